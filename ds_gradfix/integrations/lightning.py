"""Gives Lightning's loggers the logged keys, and shows the patches how it divides and clips."""

from typing import Any

from ..compat import lightning_loss
from ..compat.hooks import points
from .integration import Function, Host, Integration


class _IgnoredCalls:
    """Under DeepSpeed, Lightning's clipping does nothing. These stand for it, in the shape of torch's functions."""

    def clip_grad_norm_(self, parameters: object, max_norm: float) -> None: ...

    def clip_grad_value_(self, parameters: object, clip_value: float) -> None: ...


def integrate(module: Any, host: Host) -> None:
    def log_after_step(original: Function, precision: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = getattr(kwargs.get("model"), "trainer", None)
        adapter = host.adapter_of(getattr(trainer, "model", None))
        if trainer is None or adapter is None:
            return original(precision, *args, **kwargs)
        before, every = adapter.history.last, trainer.log_every_n_steps
        result = original(precision, *args, **kwargs)
        # Lightning calls this for every micro-batch, so only a new record shows that a step was taken.
        if (history := adapter.history).last is not before and every:
            values = history.take_uncharted()
            if (trainer.global_step + 1) % every == 0:
                values.update({**history.close_logging_window(), **history.repairs})
            for logger in trainer.loggers if values else ():
                logger.log_metrics({**values, "epoch": trainer.current_epoch}, step=trainer.global_step)
        return result

    def announce_clipping(
        original: Function,
        task: Any,
        optimizer: Any,
        gradient_clip_val: Any = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        original(task, optimizer, gradient_clip_val, gradient_clip_algorithm)
        trainer = task._trainer
        adapter = host.adapter_of(getattr(trainer, "model", None))
        if adapter and gradient_clip_val and trainer.gradient_clip_val is None:  # Trainer's own goes into the config.
            by_value = (gradient_clip_algorithm or trainer.gradient_clip_algorithm) == "value"
            call = _IgnoredCalls().clip_grad_value_ if by_value else _IgnoredCalls().clip_grad_norm_
            host.reach(points.SCRIPT_CLIP, trainer.model, call, adapter.parameters(), gradient_clip_val)

    core = module.__name__.replace("plugins.precision.deepspeed", "core.module")
    host.wrap(core, "LightningModule.clip_gradients", announce_clipping)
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
    summary = f"Gives the loggers of {package} the norms, the audit's verdicts and the repairs."
    return Integration(name, summary, f"{package}.plugins.precision.deepspeed", integrate)


LOGS = _logs("lightning-logs", "lightning.pytorch")
STANDALONE_LOGS = _logs("pytorch-lightning-logs", "pytorch_lightning")
LOOP = _loop("lightning-loop", "lightning.pytorch")
STANDALONE_LOOP = _loop("pytorch-lightning-loop", "pytorch_lightning")
