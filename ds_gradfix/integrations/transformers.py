"""Adds both norms and the skip count to Trainer's logs, and hands its max_grad_norm on to DeepSpeed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..diagnose.clip_limit import note_origin
from ..runtime.dispatch import Function
from ..runtime.records import close_logging_window
from ..runtime.replacements import Replacements
from ..settings import Settings


def integrate_trainer(module: Any, replacements: Replacements, settings: Callable[[], Settings]) -> None:
    # Keys added by a callback would come too late for the reporters.
    def add_keys(original: Function) -> Function:
        @functools.wraps(original)
        def log(trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
            if replacements.live and "loss" in logs:
                logs.update(close_logging_window(trainer.model_wrapped))
            return original(trainer, logs, *args, **kwargs)

        return log

    replacements.wrap(module, "Trainer.log", add_keys)


def integrate_config(module: Any, replacements: Replacements, settings: Callable[[], Settings]) -> None:
    # Trainer fills in the limit only where the config says "auto".
    def fill_in_limit(original: Function) -> Function:
        @functools.wraps(original)
        def trainer_config_process(config: Any, args: Any, *more: Any, **kwargs: Any) -> Any:
            if replacements.live and args.max_grad_norm is not None:
                given = config.config.setdefault("gradient_clipping", "auto")
                if given != args.max_grad_norm:  # equal on a second pass over the same config
                    note_origin(args.max_grad_norm, "Trainer's max_grad_norm" if given == "auto" else None)
            return original(config, args, *more, **kwargs)

        return trainer_config_process

    replacements.wrap(module, "HfTrainerDeepSpeedConfig.trainer_config_process", fill_in_limit)
