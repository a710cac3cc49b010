"""Sees writes to chosen parameters, and to their `.data` and views, while they stay plain nn.Parameters.

torch consults no hook for those, so this puts methods on the class. Importing this module imports torch.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_map

from .overrides import overridden

OVERWRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_")
_KEEP_VALUES = ("requires_grad_", "share_memory_", "detach_", "rename_", "resize", "sparse_", "set_", "as_strided_")
_RESHAPE = ("t_", "transpose_", "squeeze_", "unsqueeze_", "swap")
_WRITES = (
    *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith(("_", *_KEEP_VALUES, *_RESHAPE))),
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"),
)
_VIEWS = ("detach", "__getitem__", "view", "reshape", "flatten", "narrow", "t", "transpose", "permute", "diagonal")
_PROPERTIES = ("data", "T")
_MEASURES = ("dim", "ndimension", "size", "ndim", "shape")
EVERY_ACCESS = (*_WRITES, *_VIEWS, *_PROPERTIES, *_MEASURES, "chunk")
_USUAL_WRITES = ("add_", "sub_", "mul_", "div_", "clamp_", "lerp_", "masked_fill_", "__setitem__")
USUAL_ACCESS = (*_USUAL_WRITES, "data", "detach", "__getitem__", *_MEASURES)


class View(NamedTuple):
    param: Tensor
    base: Tensor  # This is the parameter, or what its .data has returned.
    of: Callable[[Tensor], Tensor] | None = None  # It takes this view of any tensor. None stands for all of it.

    def taken_of(self, tensor: Tensor) -> Tensor:
        return tensor if self.of is None else self.of(tensor)


class Alias(Tensor):
    """A view of a watched parameter that knows where it came from. Read, saved or copied, it is torch's own view."""

    origin: View

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return function(*tree_map(plain, args), **tree_map(plain, kwargs or {}))


def plain(value: Any) -> Any:
    return value.origin.taken_of(value.origin.base) if type(value) is Alias else value


def _alias(view: View) -> Alias:
    alias: Any = Tensor._make_subclass(Alias, _own(view.base, "data"))
    alias.origin = view
    return alias


def _own(tensor: Any, name: str) -> Any:
    """Looks the name up as if nothing were watched."""
    tensor = plain(tensor)
    return getattr(super(Parameter, tensor) if isinstance(tensor, Parameter) else tensor, name)


def _is_framework(module: str) -> bool:
    """DeepSpeed and torch's core move tensors about, and expect their own types. Only torch's layers initialise."""
    is_layer = module.startswith("torch.nn.modules.") and module != "torch.nn.modules.module"
    return module.partition(".")[0] in ("torch", "deepspeed") and not is_layer


class WriteWatch:
    """`write(view, name, operation, args, kwargs)` returns False if the operation is to run as usual."""

    def __init__(self, is_watched: Callable[[Any], bool], write: Callable[..., bool], assign: Callable[..., None]):
        self._is_watched, self._write, self._assign = is_watched, write, assign
        self._measured: int | None = None  # This is the id of the parameter whose shape the script has read last.
        for name in EVERY_ACCESS:
            setattr(Alias, name, self._measure(name) if name in _MEASURES else self._member(name))

    def was_just_measured(self, param: Tensor) -> bool:
        """Ask once for each write."""
        measured, self._measured = self._measured, None
        return measured == id(param)

    def _measure(self, name: str) -> object:
        def read(tensor: Any) -> Any:
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            if not (_is_framework(caller) or caller.startswith("ds_gradfix.")):
                view = view_of(tensor, self._is_watched)
                self._measured = None if view is None else id(view.param)
            return _own(tensor, name)

        return property(read)

    def install(self, names: Iterable[str], stack: ExitStack) -> None:
        for name in (name for name in names if name not in vars(Parameter)):
            stack.enter_context(overridden(Parameter, name, vars(Alias)[name]))

    def _view(self, tensor: Any) -> View | None:
        """Call it straight from the member that the script has used."""
        view = view_of(tensor, self._is_watched)
        return None if view is None or _is_framework(str(sys._getframe(2).f_globals.get("__name__"))) else view

    def _member(self, name: str) -> object:
        def write(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            view = self._view(tensor)
            is_allowed = view is not None and not (view.base.requires_grad and torch.is_grad_enabled())
            if is_allowed and self._write(view, name, getattr(Tensor, name), args, kwargs):
                return tensor
            return _own(tensor, name)(*args, **kwargs)

        def look(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            def take(source: Tensor) -> Any:
                return _own(source, name) if name in _PROPERTIES else _own(source, name)(*args, **kwargs)

            if (view := self._view(tensor)) is None:
                return take(tensor)
            if name in ("data", "detach"):
                return _alias(view._replace(base=take(view.base)))
            if name == "chunk":
                return tuple(_chunk(view, take, index) for index in range(len(take(tensor))))
            return _alias(view._replace(of=lambda whole: take(view.taken_of(whole))))

        def assign(tensor: Any, value: Tensor) -> None:
            if self._view(tensor) is not None and type(tensor) is not Alias:
                self._assign(tensor, plain(value))
            Tensor.data.__set__(plain(tensor), plain(value))  # type: ignore[attr-defined]

        if name in _PROPERTIES:
            return property(look, assign if name == "data" else None)
        return functools.wraps(getattr(Tensor, name))(write if name in _WRITES else look)


def _chunk(view: View, take: Callable[[Tensor], Any], index: int) -> Alias:
    return _alias(view._replace(of=lambda whole: take(view.taken_of(whole))[index]))


def view_of(tensor: Any, is_watched: Callable[[Any], bool]) -> View | None:
    if type(tensor) is Alias:
        return tensor.origin if is_watched(tensor.origin.param) else None
    return View(tensor, tensor) if is_watched(tensor) else None
