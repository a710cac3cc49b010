"""Puts a dispatcher on each of DeepSpeed's seams."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..compat.hooks.points import HOOK_POINTS, HookPoint
from .dispatch import Function, function_dispatcher, method_dispatcher
from .replacements import Replacements

Decorator = Callable[[Function, Function], Function]  # gets DeepSpeed's function, and the dispatcher for it


class Installer:
    def __init__(self, replacements: Replacements, decorators: Mapping[HookPoint[Any, Any], Decorator]) -> None:
        self._replacements, self._decorators = replacements, decorators
        self._wrapped: set[HookPoint[Any, Any]] = set()

    def install(self) -> None:
        """Raises for any method that is missing: now, while DeepSpeed can still be left stock."""
        for target in (target for point in HOOK_POINTS.values() for target in point.targets):
            if not (target.optional or target.exists()):
                raise AttributeError(target.path)
        self.wrap(point for point in HOOK_POINTS.values() if not point.on_demand)

    def wrap(self, points: Iterable[HookPoint[Any, Any]]) -> None:
        for point in points:
            if point not in self._wrapped:
                self._wrapped.add(point)
                for target in point.targets:
                    if target.exists():
                        self._replacements.wrap(target.module, target.path, self._maker(point, target.is_method))

    def _maker(self, point: HookPoint[Any, Any], is_method: bool) -> Callable[[Function], Function]:
        def make(original: Function) -> Function:
            dispatch = (method_dispatcher if is_method else function_dispatcher)(point, self._replacements, original)
            return self._decorators[point](original, dispatch) if point in self._decorators else dispatch

        return make
