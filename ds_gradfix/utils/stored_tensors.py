"""Finds where the tensors lie in a safetensors file or a file of torch.save. It needs no torch, and reads no values."""

from __future__ import annotations

import io
import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import GradfixError
from ..terminal import inert
from .saved_files import Anything

LARGEST_JSON = 2**26  # Parsed, it takes several times as much memory.
_LARGEST_PICKLE = 2**28  # The tensors are stored beside the pickle, and do not count.
_DEEPEST = 8  # DeepSpeed keeps no tensor in more levels of dicts and lists.
_DTYPES = (  # Each has torch's name, safetensors' name, the class of its storage, and its size in bytes.
    ("float64", "F64", "DoubleStorage", 8),
    ("float32", "F32", "FloatStorage", 4),
    ("float16", "F16", "HalfStorage", 2),
    ("bfloat16", "BF16", "BFloat16Storage", 2),
    ("int64", "I64", "LongStorage", 8),
    ("int32", "I32", "IntStorage", 4),
    ("int16", "I16", "ShortStorage", 2),
    ("int8", "I8", "CharStorage", 1),
    ("uint8", "U8", "ByteStorage", 1),
    ("bool", "BOOL", "BoolStorage", 1),
)
_DTYPE_NAMED = {name: (dtype, size) for dtype, *names, size in _DTYPES for name in names}


class UnreadableFile(GradfixError):
    """A file is damaged, past a limit, or not what its name says."""


class StoredTensor(NamedTuple):
    """A tensor on disk. The offset is in bytes, and the strides are in elements."""

    path: Path
    offset: int
    dtype: str
    element_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of elements on disk from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides)) if self.numel else 0

    def narrow(self, axis: int, start: int, length: int) -> StoredTensor:
        offset = self.offset + start * self.strides[axis] * self.element_size
        return self._replace(offset=offset, shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]))


Tensors = dict[str, "StoredTensor | None"]  # None stands for a tensor of a kind that is not read, such as fp8.


@contextmanager
def reading(path: Path, as_what: str) -> Iterator[None]:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("it is not a regular file")
        yield
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {str(error)[:100]}"
        raise UnreadableFile(inert(f"{path} cannot be read as {as_what} ({cause}). Was it copied whole?")) from None


def require_small(path: Path, size: int, most: int = LARGEST_JSON) -> None:
    if size > most:
        raise ValueError(f"{size:,} bytes of {path.name} are past the limit of {most >> 20} MiB")


def read_small_json(path: Path, key: str, kind: type) -> Any:
    """Return one member of the file's object."""
    with reading(path, f"JSON with {key}"):
        require_small(path, path.stat().st_size)
        if not isinstance(value := json.loads(path.read_bytes())[key], kind):
            raise TypeError(f"{key} is not a {kind.__name__}")
        return value


def _checked(tensor: StoredTensor, first: int, end: int) -> StoredTensor:
    numbers = (tensor.offset - first, *tensor.shape, *tensor.strides)
    if len(tensor.shape) != len(tensor.strides) or not all(type(each) is int and each >= 0 for each in numbers):
        raise ValueError("a tensor has no valid shape")
    if tensor.numel and tensor.offset + tensor.span * tensor.element_size > end:
        raise ValueError("a tensor reaches past the end of its data")
    if tensor.numel > max(tensor.span, 2**24):  # A few bytes could stand for more values than can ever be read.
        raise ValueError(f"a view repeats {tensor.span:,} values to make {tensor.numel:,}")
    return tensor


def read_safetensors(path: Path) -> Tensors:
    """The library of that name maps the whole file, whose pages then count as this process's memory."""
    with reading(path, "safetensors"), path.open("rb") as file:
        (length,), end = struct.unpack("<Q", file.read(8)), path.stat().st_size
        if 8 + length > end:
            raise ValueError("it has no header, as with a pointer of Git LFS")
        require_small(path, length)
        header, tensors = json.loads(file.read(length)), Tensors()
        for name in sorted(header.keys() - {"__metadata__"}, key=lambda name: header[name]["data_offsets"]):
            entry, tensors[name] = header[name], None
            shape, (start, stop) = tuple(entry["shape"]), (8 + length + each for each in entry["data_offsets"])
            if known := _DTYPE_NAMED.get(entry["dtype"]):
                strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
                tensors[name] = _checked(StoredTensor(path, start, *known, shape, strides), 8 + length, min(stop, end))
        return tensors


class _OtherTensor(Anything):
    """Stands for a sparse, quantised or fp8 tensor."""


class _InertUnpickler(pickle._Unpickler):
    """Builds a StoredTensor for every tensor, and a harmless stand-in for all other classes and functions.

    It derives from the unpickler in Python, since the one in C sizes a table by an index that the file gives.
    """

    def __init__(self, pickled: io.BufferedReader, path: Path, places: dict[str, tuple[int, int]]) -> None:
        super().__init__(pickled)
        self._path, self._places = path, places

    def find_class(self, module: str, name: str) -> Any:
        # Each call gets a new object, because a pickle can change the one that it is given.
        builders: dict[str, Any] = {
            "torch.Size": lambda sizes: tuple(sizes),
            "torch._utils._rebuild_tensor_v2": lambda *arguments: self._tensor(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
        }
        base: type = _OtherTensor if module == "torch._utils" else Anything
        if (module, name) == ("collections", "OrderedDict"):
            base = OrderedDict
        return builders.get(f"{module}.{name}") or type("Inert", (base,), {"stands_for": name})

    def persistent_load(self, identifier: object) -> object:
        return identifier

    def _tensor(self, storage: Any, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> object:
        if (known := _DTYPE_NAMED.get(storage[1].stands_for)) is None:
            return _OtherTensor()
        first, end = self._places[storage[2]]
        return _checked(StoredTensor(self._path, first + start * known[1], *known, shape, strides), first, end)


def read_pickle(path: Path) -> Any:
    """Read a file of torch.save without running code from it."""
    with reading(path, "a file of torch.save"), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        (entry,) = (each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
        require_small(path, entry.file_size, _LARGEST_PICKLE)
        places = {}
        for each in archive.infolist():
            if each.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was compressed after it was saved")
            file.seek(each.header_offset + 26)  # The lengths of the entry's name and of its padding stand there.
            first = sum(struct.unpack("<HH", file.read(4))) + file.tell()
            places[each.filename.rpartition("/")[2]] = first, first + each.file_size
        pickled: Any = archive.open(entry)
        return _InertUnpickler(io.BufferedReader(pickled), path, places).load()


def tensors_in(tree: object) -> Tensors:
    """Return the tensors in nested dicts and lists. The keys that lead to one, joined with dots, are its name."""
    found, seen = Tensors(), set[int]()

    def visit(node: object, keys: tuple[object, ...]) -> None:
        if isinstance(node, (StoredTensor, _OtherTensor)):
            name = ".".join(str(key) for key in keys if isinstance(key, (str, int)))
            found[name] = node if isinstance(node, StoredTensor) else None
        elif isinstance(node, (dict, list)) and id(node) not in seen and len(keys) < _DEEPEST:
            seen.add(id(node))  # A few shared references can stand for billions of values.
            for key, child in dict.items(node) if isinstance(node, dict) else enumerate(node):
                visit(child, (*keys, key))

    visit(tree, ())
    return found
