"""Puts a dispatcher on each of DeepSpeed's seams."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..compat.seams import SEAMS, Seam
from .dispatch import Function, function_dispatcher, method_dispatcher
from .replacements import Replacements

Decorator = Callable[[Function, Function], Function]  # gets DeepSpeed's function, and the dispatcher for it


class Installer:
    def __init__(self, replacements: Replacements, decorators: Mapping[Seam[Any, Any], Decorator]) -> None:
        self._replacements, self._decorators = replacements, decorators
        self._wrapped: set[Seam[Any, Any]] = set()

    def install(self) -> None:
        """Raises for any method that is missing: now, while DeepSpeed can still be left stock."""
        for target in (target for seam in SEAMS.values() for target in seam.targets):
            if not (target.optional or target.exists()):
                raise AttributeError(target.path)
        self.wrap(seam for seam in SEAMS.values() if not seam.on_demand)

    def wrap(self, seams: Iterable[Seam[Any, Any]]) -> None:
        for seam in seams:
            if seam not in self._wrapped:
                self._wrapped.add(seam)
                for target in seam.targets:
                    if target.exists():
                        self._replacements.wrap(target.module, target.path, self._maker(seam, target.is_method))

    def _maker(self, seam: Seam[Any, Any], is_method: bool) -> Callable[[Function], Function]:
        def make(original: Function) -> Function:
            dispatch = (method_dispatcher if is_method else function_dispatcher)(seam, self._replacements, original)
            return self._decorators[seam](original, dispatch) if seam in self._decorators else dispatch

        return make
