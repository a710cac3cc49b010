"""Changes other people's classes and functions for the length of a block, or the life of an ExitStack."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

ABSENT = object()


@contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """If somebody wraps the value meanwhile, their wrapper stays."""
    before = vars(owner).get(name, ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value and before is ABSENT:
            delattr(owner, name)
        elif vars(owner).get(name) is value:
            setattr(owner, name, before)


def _forward(*args: Any, _redirected_to: Any, **kwargs: Any) -> Any:
    return _redirected_to(*args, **kwargs)


@contextmanager
def redirected(function: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Makes a function without a closure run around(original, ...). It stays the same object, so this also reaches the
    names under which it has been imported, and the tables from which libraries put it back.
    """
    before = function.__code__, function.__defaults__, function.__kwdefaults__
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__code__, function.__defaults__, function.__wrapped__ = _forward.__code__, None, original
    function.__kwdefaults__ = {"_redirected_to": functools.partial(around, original)}
    try:
        yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = before
        del function.__wrapped__
