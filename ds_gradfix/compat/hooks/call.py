"""The call that a hook is given, and the descriptors by which it reads and replaces the call's arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, Generic, TypeVar

from ...settings import Settings
from ...utils.introspection import is_user_code

Memory = TypeVar("Memory")
Value = TypeVar("Value")


@dataclass
class HookContext:
    """Holds what one patch or callback keeps for one engine."""

    owner: str
    settings: Settings
    times_acted: int = 0
    memories: dict[object, Any] = field(default_factory=dict)
    while_on: ExitStack = field(default_factory=ExitStack)


Chain = tuple[tuple[Callable[[Any, Any], object], HookContext], ...]  # The outermost hook comes first.


def run_chain(
    kind: type[Call], chain: Chain, adapter: object, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> Any:
    if not chain:
        return original(*args, **kwargs)
    return chain[0][0](kind(chain, adapter, original, args, kwargs), adapter)


class Call:
    """One call into DeepSpeed, as one hook sees it. The subclasses in calls.py give access to the arguments.

    A hook calls proceed() to run the rest of the chain. An argument that it replaces changes only for that rest.
    """

    __slots__ = ("_adapter", "_args", "_chain", "_kwargs", "_original")

    def __init__(
        self, chain: Chain, adapter: object, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> None:
        self._chain, self._adapter, self._original, self._args, self._kwargs = chain, adapter, original, args, kwargs

    def proceed(self) -> Any:
        """Runs the hooks further in, and then DeepSpeed's own code."""
        rest, adapter = self._chain[1:], self._adapter  # This repeats run_chain, to spare a frame for each hook.
        if not rest:
            return self._original(*self._args, **self._kwargs)
        return rest[0][0](type(self)(rest, adapter, self._original, self._args, self._kwargs), adapter)

    def proceed_within(self, context: AbstractContextManager[object]) -> Any:
        """Works like proceed(), with `context` around DeepSpeed's code alone. The hooks further in do not see it."""

        @functools.wraps(self._original)
        def original(*args: Any, **kwargs: Any) -> Any:
            with context:
                return self._original(*args, **kwargs)

        return run_chain(type(self), self._chain[1:], self._adapter, original, self._args, self._kwargs)

    @property
    def is_wrapped(self) -> bool:
        """Says whether the script has wrapped DeepSpeed's method. Its wrapper expects the arguments as given."""
        return is_user_code(self._original)

    @property
    def settings(self) -> Settings:
        return self._chain[0][1].settings

    @property
    def while_on(self) -> ExitStack:
        """What a hook on the process enters here ends when its patch is turned off, or at unapply()."""
        return self._chain[0][1].while_on

    def acted(self, changed_training: object = True) -> None:
        """Counts one intervention, for `status()` and the journal. One that changes nothing must not count."""
        self._chain[0][1].times_acted += bool(changed_training)

    def changes_update(self, changed: object = True) -> None:
        """Works like acted(), but counts only once the step is applied. A skipped step makes no update to repair."""
        if changed:
            self._adapter.step.once_applied.append(self.counter())  # type: ignore[attr-defined]

    def counter(self) -> Callable[[], None]:
        """Returns an acted() for later use, which does not keep the call's arguments alive."""
        return Call(self._chain[:1], None, object, (), {}).acted

    def memory(self, kind: Callable[[], Memory]) -> Memory:
        """Returns this patch's own `kind()` for this engine, which is made on first use."""
        memories = self._chain[0][1].memories
        if kind not in memories:
            memories[kind] = kind()
        return memories[kind]


class Leading(Generic[Value]):
    """Stands for a call's first argument, where the hooked methods give it different names."""

    def __get__(self, call: Call, owner: object = None) -> Value:
        return call._args[0] if call._args else next(iter(call._kwargs.values()))

    def __set__(self, call: Call, value: Value) -> None:
        if call._args:
            call._args = (value, *call._args[1:])
        else:
            call._kwargs = {**call._kwargs, next(iter(call._kwargs)): value}


@dataclass(frozen=True)
class Named(Generic[Value]):
    """Stands for the argument with this name in DeepSpeed, wherever a release has it in the signature."""

    name: str
    default: object = None
    optional: bool = False  # Some supported releases lack the argument.
    position: int | None = None  # Give it if all releases agree, since a script's wrapper may hide the signature.

    def __get__(self, call: Call, owner: object = None) -> Value:
        position = self._position(call)
        return call._kwargs.get(self.name, self.default) if position is None else call._args[position]

    def __set__(self, call: Call, value: Value) -> None:
        position = self._position(call)
        if position is None:
            call._kwargs = {**call._kwargs, self.name: value}
        else:
            call._args = (*call._args[:position], value, *call._args[position + 1 :])

    def _position(self, call: Call) -> int | None:
        if self.name in call._kwargs or not call._args:
            return None
        if self.position is not None:
            return self.position if self.position < len(call._args) else None
        bound = isinstance(call._original, MethodType)
        names = positional_names(getattr(call._original, "__func__", call._original))[bound:]
        return names.index(self.name) if self.name in names[: len(call._args)] else None


_SIGNATURES: dict[object, tuple[str, ...]] = {}


def positional_names(function: Callable[..., object]) -> tuple[str, ...]:
    """Lists the positional parameters, also through older releases' decorators that lack functools.wraps."""
    if function not in _SIGNATURES:
        _SIGNATURES[function] = ()  # This ends the recursion if a closure holds itself.
        parameters = inspect.signature(function).parameters.values()
        names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        if any(each.kind is each.VAR_POSITIONAL for each in parameters):
            inner = inspect.unwrap(function)
            enclosed = inspect.getclosurevars(inner).nonlocals.values() if inspect.isfunction(inner) else ()
            names = max(
                (positional_names(each) for each in enclosed if inspect.isfunction(each)), key=len, default=names
            )
        _SIGNATURES[function] = names
    return _SIGNATURES[function]
