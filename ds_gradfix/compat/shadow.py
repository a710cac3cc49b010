"""Changes an object's attributes for the length of a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def shadowed(target: object, **values: object) -> Iterator[None]:
    """Works on the instance's own dict, so its class, its other instances and its pickles never see the change."""
    own = vars(target)
    before = {name: own.get(name, _ABSENT) for name in values}
    own.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value
