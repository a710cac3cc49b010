"""Gives Lightning's loggers both norms and the skip count, and shows which losses Lightning has divided."""

from typing import Any

from ..compat import lightning_loss
from .integration import Function, Host, Integration


def integrate(module: Any, host: Host) -> None:
    def log_after_step(original: Function, precision: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = getattr(kwargs.get("model"), "trainer", None)
        adapter = host.adapter_of(getattr(trainer, "model", None))
        if trainer is None or adapter is None:
            return original(precision, *args, **kwargs)
        before, every = adapter.history.last, trainer.log_every_n_steps
        result = original(precision, *args, **kwargs)
        # Lightning calls this for every micro-batch, so only a new record shows that a step was taken.
        if adapter.history.last is not before and every and (trainer.global_step + 1) % every == 0:
            values = adapter.history.close_logging_window()
            for logger in trainer.loggers:
                logger.log_metrics({**values, "epoch": trainer.current_epoch}, step=trainer.global_step)
        return result

    # Lightning 2.1 renamed the class.
    name = "DeepSpeedPrecision" if hasattr(module, "DeepSpeedPrecision") else "DeepSpeedPrecisionPlugin"
    host.wrap(module, f"{name}.optimizer_step", log_after_step)


def _note_division(original: Function, loop: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(loop, *args, **kwargs)
    if loop.trainer.strategy.handles_gradient_accumulation:
        lightning_loss.note_division(result.closure_loss, loop.trainer.accumulate_grad_batches)
    return result


def integrate_loop(module: Any, host: Host) -> None:
    host.wrap(module, "_AutomaticOptimization._training_step", _note_division)


def _loop(name: str, package: str) -> Integration:
    summary = f"Shows the patches and the audit which losses {package} has divided."
    return Integration(name, summary, f"{package}.loops.optimization.automatic", integrate_loop)


def _logs(name: str, package: str) -> Integration:
    summary = f"Gives the loggers of {package} both norms and the count of skipped steps."
    return Integration(name, summary, f"{package}.plugins.precision.deepspeed", integrate)


LOGS = _logs("lightning-logs", "lightning.pytorch")
STANDALONE_LOGS = _logs("pytorch-lightning-logs", "pytorch_lightning")
LOOP = _loop("lightning-loop", "lightning.pytorch")
STANDALONE_LOOP = _loop("pytorch-lightning-loop", "pytorch_lightning")
