"""Adds both norms and the skip count to Trainer's logs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..runtime.dispatch import Function
from ..runtime.records import logged_values
from ..runtime.replacements import Replacements
from ..settings import Settings


def integrate(module: Any, replacements: Replacements, settings: Callable[[], Settings]) -> None:
    # Keys added by a callback would come too late for the reporters.
    def add_keys(original: Function) -> Function:
        @functools.wraps(original)
        def log(trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
            if replacements.live and "loss" in logs:
                logs.update(logged_values(trainer.model_wrapped))
            return original(trainer, logs, *args, **kwargs)

        return log

    replacements.wrap(module, "Trainer.log", add_keys)
