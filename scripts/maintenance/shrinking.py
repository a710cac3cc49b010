"""Reduces a finding of either random search to the few settings that bring it about."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

Found = TypeVar("Found")


def shrink(found: Found, is_valid: Callable[[Found], bool], still_fails: Callable[[Found], bool]) -> Found:
    """Simplifies one field of a dataclass after another, for as long as the failure stays."""
    while True:
        start = found
        for each in fields(found):
            default = each.default_factory() if each.default is MISSING else each.default
            while True:
                values = _simpler_values(getattr(found, each.name), default)
                candidates = (replace(found, **{each.name: value}) for value in values)
                simpler = next(filter(still_fails, filter(is_valid, candidates)), None)
                if simpler is None:
                    break
                found = simpler
        if found == start:
            return found


def _simpler_values(value: Any, default: Any) -> Iterator[Any]:
    """Yields the default, and then the value without one of its items."""
    if value == default:
        return
    yield default
    if isinstance(value, Mapping) and len(value) > 1:
        yield from ({key: each for key, each in value.items() if key != dropped} for dropped in value)
    elif isinstance(value, tuple) and len(value) > 1:
        yield from (value[:index] + value[index + 1 :] for index in range(len(value)))
