"""Reads the files of a checkpoint. A tensor stays on disk until it is used."""

from __future__ import annotations

import functools
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..interrupts import reraise_if_from_script
from .lazy import torch

_DAMAGED_FILE = (OSError, EOFError, struct.error, pickle.UnpicklingError, RuntimeError)
_OTHER_LAYOUT = (LookupError, TypeError, ValueError, AttributeError)
UNREADABLE = (*_DAMAGED_FILE, *_OTHER_LAYOUT)


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Leaves the block if a file in it cannot be read."""
    try:
        yield
    except UNREADABLE as error:
        reraise_if_from_script(error)


class Anything:
    """Stands for every class and function that a pickle names, and for whatever they would return."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _ignore(self, *args: object, **kwargs: object) -> Anything:
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _NumpyType(Anything):
    def __init__(self, code: object = "", *args: object) -> None:
        self.format = {"f8": "<d", "f4": "<f", "i8": "<q", "i4": "<i"}.get(str(code))


def _numpy_number(kind: object, content: object) -> object:
    """Rebuilds a numpy scalar. A learning rate that was computed with numpy is saved as one."""
    if isinstance(kind, _NumpyType) and kind.format and isinstance(content, bytes):
        return struct.unpack(kind.format, content)[0]
    return Anything()


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        builders: dict[str, Any] = {
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # This is how pickle writes bytes.
            "numpy.dtype": _NumpyType,
            "numpy.core.multiarray.scalar": _numpy_number,
            "numpy._core.multiarray.scalar": _numpy_number,
            "torch.Size": torch.Size,
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
        }
        # Each answer is a new object, since a pickle can change what it is given.
        builder = builders.get(f"{module}.{name}")
        return type("Inert", (Anything,), {}) if builder is None else functools.partial(builder)


def read_trusted(path: Path) -> Any:
    """Unpickles a file in full. Use it only on a checkpoint that the script has asked DeepSpeed to load."""
    return _read(path, pickle)


def read_untrusted(path: Path) -> Any:
    """Reads a file without running code from it. All but tensors and plain data become `Anything`."""
    inert = SimpleNamespace(
        __name__="inert", Unpickler=_TensorUnpickler, load=lambda file, **how: _TensorUnpickler(file, **how).load()
    )
    return _read(path, inert)


def _read(path: Path, pickle_module: object) -> Any:
    can_map = zipfile.is_zipfile(path)  # DeepSpeed's fast writer uses torch's older format.
    return torch.load(str(path), map_location="cpu", pickle_module=pickle_module, weights_only=False, mmap=can_map)
