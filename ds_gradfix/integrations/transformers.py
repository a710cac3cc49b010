"""Adds the logged keys to Trainer's logs, hands its max_grad_norm on, and has it build the engine."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from ..callbacks.clip_limit import note_origin
from ..compat.training_loop import has_own_loop
from ..patches import trainer_prepare
from ..utils.shadow import shadowed
from ..versions import LibraryVersions
from .integration import Function, Host, Integration
from .training_loop import engine_of

_LIMIT, _FROM_TRAINER = "gradient_clipping", "Trainer's max_grad_norm"
# It holds a plain number, so it survives a copy, and the pickle in a checkpoint loads without the plugin.
_WRITTEN = "_ds_gradfix_clip_limit"


def _is_reporter(callback: object) -> bool:
    return any(kind.__module__ == "transformers.integrations.integration_utils" for kind in type(callback).__mro__)


def _entries_fitted(trainer: Any, layers: Collection[str], charts: dict[str, float]) -> ExitStack:
    """Keeps the layers off the console. Only reporters get `charts`, as other callbacks may need fixed keys."""

    def log_with(more: dict[str, float], on_log: Function, *args: Any, logs: dict[str, float], **kwargs: Any) -> Any:
        return on_log(*args, logs={**{key: logs[key] for key in logs if key not in layers}, **more}, **kwargs)

    stack = ExitStack()
    for callback in trainer.callback_handler.callbacks if layers or charts else ():
        prints = {"PrinterCallback", "ProgressCallback"} & {kind.__name__ for kind in type(callback).__mro__}
        if (prints and layers) or _is_reporter(callback):
            on_log = functools.partial(log_with, {} if prints else charts, callback.on_log)
            stack.enter_context(shadowed(callback, on_log=on_log))
    return stack


def _as_recorded(norm: float, logs: dict[str, float]) -> float:
    """Undoes the rounding that a tensor has added, so that the log has one number for one norm."""
    recorded = (logs[key] for key in ("grad_norm_post_clip", "grad_norm_pre_clip") if key in logs)
    return next((each for each in recorded if math.isclose(each, norm, rel_tol=1e-7)), norm)


def integrate_trainer(module: Any, host: Host) -> None:
    # Keys that a TrainerCallback added would come too late for the reporters.
    def add_keys(original: Function, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        # TRL's PPO prepares its own engine, and logs its losses under "loss/".
        adapter = host.adapter_of(trainer.model_wrapped) or host.adapter_of(engine_of(trainer.accelerator))
        if not (adapter and any(str(key).partition("/")[0] == "loss" for key in logs)):
            return original(trainer, logs, *args, **kwargs)
        history = adapter.history
        logs.update(history.close_logging_window(), **(layers := history.take_layers()))
        if logs.get("grad_norm") is not None:
            logs["grad_norm"] = _as_recorded(float(logs["grad_norm"]), logs)  # Trainer 4.38 logs the tensor.
        not_finite = [key for key in history.logged_values() if key not in logs]
        if not_finite and adapter.scales_loss:
            # An fp16 overflow is part of a healthy run, whose callbacks may count on the same keys in every entry.
            not_finite += {"grad_norm_pre_clip_max"} - logs.keys()
            logs.update(dict.fromkeys(not_finite, math.inf))
        if not_finite and logs.get("grad_norm") == math.inf:
            not_finite.append("grad_norm")
            if not adapter.scales_loss:
                del logs["grad_norm"]
        entries = len(trainer.state.log_history)
        with _entries_fitted(trainer, layers, {**history.take_uncharted(), **history.repairs}):
            result = original(trainer, logs, *args, **kwargs)
        # The history is saved as JSON, which has no infinity.
        for entry in trainer.state.log_history[entries:]:
            entry.update(dict.fromkeys(not_finite))
        return result

    def chart_between_entries(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer calls this after each step. Its reporters chart a value at whatever step they are given it."""
        adapter = host.adapter_of(trainer.model_wrapped)
        if adapter and not trainer.control.should_log and (values := adapter.history.take_uncharted()):
            handler = trainer.callback_handler
            with shadowed(handler, callbacks=list(filter(_is_reporter, handler.callbacks))):
                handler.on_log(trainer.args, trainer.state, trainer.control, values)
        return original(trainer, *args, **kwargs)

    host.wrap(module, "Trainer.log", add_keys)
    host.wrap(module, "Trainer._maybe_log_save_evaluate", chart_between_entries)


def _take_back_limit(config: Any, args: Any) -> bool:
    """Removes a limit that we wrote earlier, as the script may have changed its own since. Returns whether to write."""
    # Copies of the arguments may share a config, and Trainer may give the arguments a new one.
    if config.config.get(_LIMIT) in (vars(each).get(_WRITTEN) for each in (config, args)):
        config.config.pop(_LIMIT, None)
    if _LIMIT in config.config or args.max_grad_norm is None:
        return False
    vars(config)[_WRITTEN] = vars(args)[_WRITTEN] = args.max_grad_norm
    note_origin(args.max_grad_norm, _FROM_TRAINER)
    return True


def integrate_config(module: Any, host: Host) -> None:
    # Trainer fills in the limit only where the config says "auto". It does so while its arguments are being built.
    def fill_in_limit(original: Function, config: Any, args: Any, *more: Any, **kwargs: Any) -> Any:
        if _take_back_limit(config, args):
            config.config[_LIMIT] = "auto"
        elif args.max_grad_norm not in (None, given := config.config.get(_LIMIT)):  # They are equal on a second pass.
            note_origin(args.max_grad_norm, _FROM_TRAINER if given == "auto" else None)
        return original(config, args, *more, **kwargs)

    def renew_limit(original: Function, config: Any, args: Any, *more: Any, **kwargs: Any) -> Any:
        if _take_back_limit(config, args):
            config.config[_LIMIT] = args.max_grad_norm
        return original(config, args, *more, **kwargs)

    host.wrap(module, "HfTrainerDeepSpeedConfig.trainer_config_process", fill_in_limit)
    host.wrap(module, "HfTrainerDeepSpeedConfig.trainer_config_finalize", renew_limit)


def integrate_engine(module: Any, host: Host) -> None:
    if not trainer_prepare.PATCH.affects[0].fits(LibraryVersions(module.__version__)):
        return
    from accelerate.utils import DummyScheduler

    class NoScheduler(DummyScheduler):
        """It leads Trainer to prepare(). Trainer then gets None back, and builds its own scheduler as usual."""

    def lend_scheduler(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer, scheduler = original(trainer, *args, **kwargs)
        will_prepare = optimizer is not None and trainer.model_wrapped is trainer.model and not has_own_loop(trainer)
        return optimizer, NoScheduler(optimizer) if scheduler is None and will_prepare else scheduler

    def take_it_back(original: Function, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        if objects and isinstance(objects[-1], NoScheduler):
            return (*original(accelerator, *objects[:-1], **kwargs), None)
        return original(accelerator, *objects, **kwargs)

    host.wrap(module, "deepspeed_init", lend_scheduler)
    host.wrap(module, "Accelerator.prepare", take_it_back)


LOGS = Integration(
    name="trainer-logs",
    summary="Adds the norms, the audit's verdicts and the repairs to Trainer's logs.",
    module="transformers.trainer",
    install=integrate_trainer,
)
CLIP_LIMIT = Integration(
    name="trainer-clip-limit",
    summary="Hands max_grad_norm to a DeepSpeed config that has no gradient_clipping.",
    module="transformers.integrations.deepspeed",
    install=integrate_config,
    repairs=True,
)
ENGINE = Integration(
    name="trainer-engine",
    summary="Has the Trainer of transformers 5.1.0 build DeepSpeed's engine.",
    module="transformers.trainer",
    install=integrate_engine,
    requires=trainer_prepare.PATCH.provides,
)
