"""Puts a dispatcher on each of DeepSpeed's hook points."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..compat.hooks.points import HOOK_POINTS, HookPoint, Target
from .dispatch import Function, function_dispatcher, method_dispatcher
from .replacements import Replacements

Decorator = Callable[[Function, Function], Function]  # It gets DeepSpeed's function, and its dispatcher.


class Installer:
    def __init__(self, replacements: Replacements, decorators: Mapping[HookPoint[Any, Any], Decorator]) -> None:
        self._replacements, self._decorators = replacements, decorators
        self._wrapped: set[HookPoint[Any, Any]] = set()

    def install(self) -> None:
        """Checks the on-demand hook points too, so that a missing method raises while DeepSpeed can be left stock."""
        for target in (target for point in HOOK_POINTS.values() for target in point.targets):
            if not (target.optional or target.exists()):
                raise AttributeError(target.path)
        self.wrap(point for point in HOOK_POINTS.values() if not point.on_demand)

    def wrap(self, points: Iterable[HookPoint[Any, Any]]) -> None:
        for point in points:
            if point not in self._wrapped:
                self._wrapped.add(point)
                for target in filter(Target.exists, point.targets):
                    self._replacements.wrap(target.module, target.path, functools.partial(self._make, point, target))

    def _make(self, point: HookPoint[Any, Any], target: Target, original: Function) -> Function:
        dispatch = (method_dispatcher if target.is_method else function_dispatcher)(point, self._replacements, original)
        if point in self._decorators:
            dispatch = self._decorators[point](original, dispatch)
        return functools.wraps(original)(dispatch)
