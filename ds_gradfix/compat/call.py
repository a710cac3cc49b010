"""What a hook is handed: the call that it stands around."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..settings import Settings
from .seams import Seam

Memory = TypeVar("Memory")
Hook = Callable[["Call", Any], Any]  # the second argument is the engine's OptimizerAdapter
Hooks = Mapping[Seam, Hook]


@dataclass
class HookContext:
    """What one patch or watcher keeps for one engine."""

    settings: Settings
    times_acted: int = 0
    memories: dict[object, Any] = field(default_factory=dict)


Chain = tuple[tuple[Hook, HookContext], ...]


def run_chain(chain: Chain, adapter: Any, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    if not chain:
        return original(*args, **kwargs)
    return chain[0][0](Call(chain, adapter, original, args, kwargs), adapter)


class Call:
    """One call into DeepSpeed. `args` leaves out `self`."""

    __slots__ = ("_adapter", "_chain", "_original", "args", "kwargs")

    def __init__(
        self, chain: Chain, adapter: Any, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> None:
        self._chain, self._adapter, self._original, self.args, self.kwargs = chain, adapter, original, args, kwargs

    def proceed(self) -> Any:
        """Runs the hooks further in, and then DeepSpeed's own code."""
        return run_chain(self._chain[1:], self._adapter, self._original, self.args, self.kwargs)

    def proceed_within(self, context: AbstractContextManager[object]) -> Any:
        """Like proceed(), with `context` around the wrapped code alone. The hooks further in do not see it."""

        @functools.wraps(self._original)
        def original(*args: Any, **kwargs: Any) -> Any:
            with context:
                return self._original(*args, **kwargs)

        return run_chain(self._chain[1:], self._adapter, original, self.args, self.kwargs)

    def argument(self, name: str, default: Any = None) -> Any:
        position = self._position(name)
        return self.kwargs.get(name, default) if position is None else self.args[position]

    def replace(self, name: str, value: object) -> None:
        position = self._position(name)
        if position is None:
            self.kwargs = {**self.kwargs, name: value}
        else:
            self.args = (*self.args[:position], value, *self.args[position + 1 :])

    @property
    def first(self) -> Any:
        """The leading argument, for seams whose owners give it different names."""
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    @first.setter
    def first(self, value: object) -> None:
        if self.args:
            self.args = (value, *self.args[1:])
        else:
            self.replace(next(iter(self.kwargs)), value)

    @property
    def owner(self) -> Any:
        """The `self` of a method."""
        return self._original.__self__  # type: ignore[attr-defined]

    @property
    def settings(self) -> Settings:
        return self._chain[0][1].settings

    def acted(self) -> None:
        """Counts one intervention, for `status()`."""
        self._chain[0][1].times_acted += 1

    def memory(self, kind: Callable[[], Memory]) -> Memory:
        """This patch's own `kind()` for this engine, made on first use."""
        memories = self._chain[0][1].memories
        if kind not in memories:
            memories[kind] = kind()
        return memories[kind]

    def _position(self, name: str) -> int | None:
        if name in self.kwargs:
            return None
        bound = inspect.ismethod(self._original)
        names = _positional_names(self._original.__func__ if bound else self._original)[bound:]  # type: ignore[attr-defined]
        if not names:  # a wrapper hides the signature; the usual one leads with the loss
            return 0 if name == "loss" and self.args else None
        return names.index(name) if name in names[: len(self.args)] else None


_SIGNATURES: dict[Any, tuple[str, ...]] = {}


def _positional_names(function: Any) -> tuple[str, ...]:
    """Also sees through decorators that forward *args without functools.wraps, as older releases have."""
    if function not in _SIGNATURES:
        _SIGNATURES[function] = ()  # a closure may hold itself
        parameters = inspect.signature(function).parameters.values()
        names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        if any(each.kind is each.VAR_POSITIONAL for each in parameters):
            enclosed = inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ()
            names = max(
                (_positional_names(each) for each in enclosed if inspect.isfunction(each)), key=len, default=names
            )
        _SIGNATURES[function] = names
    return _SIGNATURES[function]
