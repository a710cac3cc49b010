"""Gives Lightning's loggers both norms and the skip count."""

from __future__ import annotations

import functools
from typing import Any

from .integration import Function, Host, Integration


def integrate(module: Any, host: Host) -> None:
    def log_after_step(original: Function) -> Function:
        @functools.wraps(original)
        def optimizer_step(precision: Any, optimizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(precision, optimizer, model, *args, **kwargs)
            trainer = model.trainer
            adapter, every = host.adapter_of(trainer.model), trainer.log_every_n_steps
            if host.on and adapter and adapter.history.has_news and every and (trainer.global_step + 1) % every == 0:
                values = adapter.history.close_logging_window()
                for logger in trainer.loggers:
                    logger.log_metrics(dict(values), step=trainer.global_step)
            return result

        return optimizer_step

    host.wrap(module, "DeepSpeedPrecision.optimizer_step", log_after_step)


def _logs(name: str, package: str) -> Integration:
    summary = f"Gives the loggers of {package} both norms and the count of skipped steps."
    return Integration(name, summary, f"{package}.plugins.precision.deepspeed", integrate)


LOGS = _logs("lightning-logs", "lightning.pytorch")
STANDALONE_LOGS = _logs("pytorch-lightning-logs", "pytorch_lightning")
