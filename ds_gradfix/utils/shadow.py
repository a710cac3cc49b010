"""Changes an object's attributes for the length of a block."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .overrides import ABSENT, overridden


def shadowed(target: object, **values: object) -> AbstractContextManager[None]:
    """Sets attributes in the instance's own dict, so that its class and its other instances never see them."""
    return _Shadow(vars(target), values)


class _Shadow:
    """Every step enters one, and a class costs less than a generator with @contextmanager."""

    def __init__(self, own: dict[str, object], values: dict[str, object]) -> None:
        self._own, self._values = own, values

    def __enter__(self) -> None:
        self._before = {name: self._own.get(name, ABSENT) for name in self._values}
        self._own.update(self._values)

    def __exit__(self, *error: object) -> None:
        for name, value in self._before.items():
            if value is ABSENT:
                self._own.pop(name, None)
            else:
                self._own[name] = value


class InstanceWrapper:
    """Replaces an instance's method between put_on() and take_off(). One that the script assigns meanwhile stays."""

    def __init__(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._own, self._name, self._wrapper = vars(target), name, wrapper
        self._before: object = ABSENT

    def put_on(self) -> None:
        self._before, self._own[self._name] = self._own.get(self._name, ABSENT), self._wrapper

    def take_off(self) -> bool:
        """Returns whether it was on."""
        was_on = self._own.get(self._name) is self._wrapper
        if was_on and self._before is ABSENT:
            del self._own[self._name]
        elif was_on:
            self._own[self._name] = self._before
        return was_on


@contextmanager
def around_method(target: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Makes target.name(...) run around(method, ...) within the block, also if a subclass overrides the method.

    The wrapper goes on the class unless the instance has a method of its own, so that copies of the instance and later
    patches keep working.
    """
    owner: Any = target if name in vars(target) else type(target)
    before = vars(owner).get(name, ABSENT)

    def on_instance(*args: Any, **kwargs: Any) -> Any:
        return around(before, *args, **kwargs)

    def on_class(self: Any, *args: Any, **kwargs: Any) -> Any:
        method = getattr(super(owner, self), name) if before is ABSENT else before.__get__(self, type(self))
        return around(method, *args, **kwargs) if self is alive[0] else method(*args, **kwargs)

    wrapper, alive = functools.wraps(getattr(owner, name))(on_instance if owner is target else on_class), [target]
    with overridden(owner, name, wrapper):
        try:
            yield
        finally:
            alive[0] = None  # A wrapper that stays, since another has wrapped it, must not keep the target alive.
