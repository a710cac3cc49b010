"""Gives fairscale's FSDP the plugin's rule for which parameters have a gradient, as part of frozen-params."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..gradients import params_with_grad
from ..runtime.replacements import Replacements
from ..settings import Settings


def integrate(module: Any, replacements: Replacements, settings: Callable[[], Settings]) -> None:
    def follow_rule(original: property) -> property:
        def getter(fsdp: Any) -> Any:
            if not replacements.live or "frozen-params" in settings().disable:
                return original.__get__(fsdp)
            return params_with_grad(fsdp.parameters())

        return property(getter, doc=params_with_grad.__doc__)

    replacements.wrap(module, "FullyShardedDataParallel.params_with_grad", follow_rule)
