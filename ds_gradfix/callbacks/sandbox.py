"""Undoes what a forward and a backward change, and keeps them from reaching another rank."""

from __future__ import annotations

import functools
import random
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from ..utils.introspection import MODEL_LIBRARIES, is_scripts_class, is_user_code, library_of_class
from ..utils.lazy import torch
from ..utils.tensors import dense_tensors_in
from ..utils.types import Tensor

_MOST_BYTES, _MOST_MEMBERS = 2**24, 1000
_STATISTICS = ("running_mean", "running_var")  # The batch norms write to these, although their schemas do not say so.


class Declined(Exception):
    """The second run cannot go on. The text is a clause that says why, and holds none of the user's data."""


def _members(container: Any) -> list[Any]:
    return [it for pair in container.items() for it in pair] if isinstance(container, dict) else list(container)


def _addresses(values: object) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in dense_tensors_in(values)}


class Sandbox(ExitStack):
    """At its end, it restores the objects given to `keep`, and what torch's operators have written under `guard`."""

    def __init__(self) -> None:
        super().__init__()
        self.has_changed = False  # Something had to be restored, so the model has a state.
        self._kept: dict[int, object] = {}
        self._made: set[int] = set()
        self._read: set[int] = set()
        self._known = {0}
        self._watched: set[int] = set()
        self.has_read_watched = self.has_generator = False
        self._room = _MOST_BYTES

    def leave_out(self, values: Iterable[object]) -> None:
        self._kept.update((id(each), each) for each in values)

    def keep(self, value: Any, depth: int = 4) -> None:
        """Follows containers, attributes, and the script's classes and the variables of its functions."""
        if not depth or isinstance(value, (str, int, float, ModuleType)):
            return
        if id(value) in self._kept or library_of_class(type(value)) in ("ds_gradfix", "logging"):
            return
        self._kept[id(value)] = value
        inner: Iterable[object] = ()
        if isinstance(value, (dict, list, set, deque, tuple)):
            members = _members(value)
            self.callback(self._refill, value, members)
            inner = members[-_MOST_MEMBERS:]
        elif isinstance(value, FunctionType):
            inner = self._keep_variables(value) if is_user_code(value, *MODEL_LIBRARIES) else ()
        elif isinstance(value, type):
            inner = [each for kind in value.__mro__ if is_scripts_class(kind) for each in self._keep_class(kind)]
        elif isinstance(value, MethodType):
            inner = value.__func__, value.__self__
        elif isinstance(value, functools.partial):
            inner = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random"):
            source, self.has_generator = getattr(value, "bit_generator", value), True
            self.callback(source.__setstate__, source.__getstate__())
        elif library_of_class(type(value)) == "numpy" and type(value).__name__ == "ndarray":
            if value.flags.writeable and value.nbytes <= self._room:
                self._room -= value.nbytes
                self.callback(self._put_array_back, value, value.copy())
        elif library_of_class(type(value)) != "deepspeed" and hasattr(value, "__dict__"):
            for tensor in dense_tensors_in(value) if torch.is_tensor(value) else ():
                self.callback(self._put_data_back, tensor, tensor.data)
            # An object with a lock is shared with another thread, whose work must stand.
            if not any(library_of_class(type(each)) in ("_thread", "threading") for each in vars(value).values()):
                self.keep(vars(value), depth)
        elif is_scripts_class(type(value)):
            names = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
            inner = [getattr(value, name) for name in names]
            for name, each in zip(names, inner):
                self.callback(self._assign, value, name, each)
        for each in inner:
            self.keep(each, depth - 1)

    def _keep_variables(self, function: FunctionType) -> list[object]:
        cells = (cell for cell in function.__closure__ or () if cell != CellType())  # A cell may be empty.
        places: list[tuple[Any, str]] = [(cell, "cell_contents") for cell in cells]
        outer = type("Globals", (), {})()
        outer.__dict__ = function.__globals__
        places += [(outer, name) for name in function.__code__.co_names if name in function.__globals__]
        values = list(function.__defaults__ or ())
        for owner, name in places:
            values.append(getattr(owner, name))
            self.callback(self._assign, owner, name, values[-1])
        return values

    def _keep_class(self, kind: type) -> list[object]:
        data = {
            name: it for name, it in vars(kind).items() if not (name.startswith("__") or hasattr(type(it), "__get__"))
        }
        for name, value in data.items():
            self.callback(self._assign, kind, name, value)
        return [*data.values(), *(each for each in vars(kind).values() if isinstance(each, FunctionType))]

    def _put_array_back(self, array: Any, values: Any) -> None:
        if array.tobytes() != values.tobytes():
            array[...], self.has_changed = values, True

    def _assign(self, owner: object, name: str, value: object) -> None:
        if getattr(owner, name, None) is not value:
            self.has_changed = True
            setattr(owner, name, value)

    def _refill(self, container: Any, members: list[Any]) -> None:
        if list(map(id, _members(container))) != list(map(id, members)):
            self.has_changed = True
            container.clear()
            content = dict(zip(members[::2], members[1::2])) if isinstance(container, dict) else members
            (container.update if isinstance(container, (dict, set)) else container.extend)(content)

    def _put_data_back(self, tensor: Tensor, data: Tensor) -> None:
        if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
            tensor.data, self.has_changed = data, True

    def has_made(self, tensor: Tensor) -> bool:
        return _addresses(tensor) <= self._made

    def know(self, tensors: object) -> None:
        self._known |= _addresses(tensors)

    def watch(self, tensors: Iterable[Tensor]) -> None:
        """Notes in `has_read_watched` whether an operator computes with one of these very objects."""
        self._watched = set(map(id, tensors))

    @property
    def has_read_unknown(self) -> bool:
        """The script may hand the model data past its inputs, as in an attribute."""
        return not self._read <= self._known

    def guard(self) -> AbstractContextManager[object]:
        """It must end before the sandbox does."""
        run = self._run

        class Guard(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
                return run(operator, args, kwargs or {})

        return Guard()

    def _run(self, operator: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if "c10d" in operator.namespace or operator.namespace in ("deepspeed", "symm_mem"):
            raise Declined("the model exchanges tensors with other ranks")
        for index, argument in enumerate(operator._schema.arguments):
            value: Any = args[index] if index < len(args) else kwargs.get(argument.name)
            if isinstance(value, torch.Generator):
                self._undo(value.set_state, value.get_state())
                self.has_generator = True
            elif argument.name in _STATISTICS or (argument.alias_info and argument.alias_info.is_write):
                for tensor in (each for each in dense_tensors_in(value) if not self.has_made(each)):
                    self._room -= tensor.numel() * tensor.element_size()
                    if self._room < 0 or torch.Tag.inplace_view in operator.tags:
                        raise Declined("the model changes more of its state than can be undone")
                    self._undo(tensor.data.copy_, tensor.detach().clone())
        if operator is not torch.ops.aten.detach.default:
            self.has_read_watched |= not self._watched.isdisjoint(map(id, dense_tensors_in((args, kwargs))))
        result = operator(*args, **kwargs)
        given = set() if operator is torch.ops.aten.lift_fresh.default else _addresses((args, kwargs))
        self._read |= given - self._made
        self._made |= _addresses(result) - given
        return result

    def _undo(self, restore: Callable[[Tensor], object], state: Tensor) -> None:
        self.has_changed = True
        self.callback(restore, state)
