"""What is lost when DeepSpeed's config, or accelerate, replaces the framework's optimizer or schedule."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..compat.engine import Engine
from ..compat.training_loop import TrainingLoop
from ..terminal import inert

# DeepSpeed's schedules, and the values of Trainer's lr_scheduler_type that mean the same.
_SAME_SHAPE = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine", "cosine_with_min_lr"),
}


def find(training_loop: TrainingLoop, engine: Engine) -> Iterator[str]:
    if training_loop.is_trainer:
        for section, lost_in in (("optimizer", _lost_in_optimizer), ("scheduler", _lost_in_scheduler)):
            if engine.section(section) and (lost := list(lost_in(training_loop, engine))):
                yield (
                    f"The \"{section}\" section of DeepSpeed's config replaces Trainer's {section}, so this is lost: "
                    f"{'; '.join(lost)}. Delete that section to have Trainer's."
                )
    if training_loop.optimizer is not None and (
        change := _change_of_rule(training_loop.optimizer, engine.user_optimizer)
    ):
        yield (
            f"For optimizer offload, accelerate has replaced {type(training_loop.optimizer).__name__} with "
            f'{type(engine.user_optimizer).__name__}, {change}. To keep it, set "zero_force_ds_cpu_optimizer": false.'
        )


def _text(choice: Any) -> str:
    return str(getattr(choice, "value", choice))


def _lost_in_optimizer(training_loop: TrainingLoop, engine: Engine) -> Iterator[str]:
    trainer, section = training_loop.trainer, engine.section("optimizer")
    if not (optim := _text(trainer.args.optim)).startswith("adamw") or "8bit" in optim:
        yield f"optim={optim}, as the optimizer is {section.get('type')}"
    if any(group.get("weight_decay") for group in engine.user_optimizer.param_groups):
        decaying = set(trainer.get_decay_parameter_names(engine.model))
        trainable = (name for name, param in engine.model.named_parameters() if param.requires_grad)
        if spared := [name for name in trainable if name not in decaying]:
            yield f"the exemption from weight decay of {len(spared)} biases and norms, such as {inert(spared[0])}"
    if training_loop.overrides("create_optimizer"):
        yield f"any rates and groups that {type(trainer).__name__}.create_optimizer would set"


def _lost_in_scheduler(training_loop: TrainingLoop, engine: Engine) -> Iterator[str]:
    trainer, section = training_loop.trainer, engine.section("scheduler")
    kind, values = section.get("type"), section.get("params", {})
    if (asked := _text(trainer.args.lr_scheduler_type)) not in _SAME_SHAPE.get(str(kind), ()):
        yield f"lr_scheduler_type={asked}, as the schedule is {kind}"
    warms_up = trainer.args.warmup_steps or getattr(trainer.args, "warmup_ratio", 0)
    if kind in _SAME_SHAPE and warms_up and values.get("warmup_type") != "linear":
        yield 'the linear warm-up, as DeepSpeed\'s is logarithmic without "warmup_type": "linear"'
    if isinstance(values.get("warmup_max_lr"), (int, float)) and len(training_loop.initial_lrs) > 1:
        yield "the groups' own rates, as warmup_max_lr holds for all"
    if training_loop.overrides("create_scheduler"):
        yield f"any schedule that {type(trainer).__name__}.create_scheduler would build"


def _change_of_rule(given: Any, used: Any) -> str | None:
    if given is used:
        return None
    name = type(given).__name__.lower()
    if not any(rule in name and rule in type(used).__name__.lower() for rule in ("adam", "adagrad", "lion")):
        return "which is another algorithm"
    if name.startswith(("adamax", "nadam", "radam")) or any(group.get("amsgrad") for group in given.param_groups):
        return "which is plain Adam"
    decoupled = "adamw" in name or getattr(given, "adam_w_mode", given.defaults.get("decoupled_weight_decay", False))
    decays = any(group.get("weight_decay") for group in given.param_groups)
    if decays and bool(getattr(used, "adam_w_mode", decoupled)) != bool(decoupled):
        return f"which {'adds weight decay to the gradient' if decoupled else 'decouples the weight decay'}"
    return None
