"""A config -> every run that it can become, once "auto", the optimizer and the model are known."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

from ..compat import config_rules as rules
from ..compat.config_keys import release_reads
from ..facts import Framework, Precision, Run, Stack
from .values import AUTO, Config, is_number, lookup

MODEL_FACTS = ("moe", "pipeline", "tensor_parallel", "sequence_parallel")
MANY_STEPS = 3  # stands for any longer accumulation: it has a first, a middle and a last micro-batch
_EITHER = (False, True)


@dataclass(frozen=True)
class Completion:
    assumed: dict[str, Any]  # a value for each fact that the config leaves open
    run: Run

    @property
    def plain_model(self) -> bool:
        """Whether it assumes no parallelism beyond what the config shows."""
        return not any(self.assumed.get(fact) for fact in MODEL_FACTS)


def complete(config: Config, release: str) -> list[Completion]:
    """Only combinations that DeepSpeed accepts. Raises Refused if there is none."""
    choices = _choices(config, release)
    open_facts = [fact for fact, values in choices.items() if len(values) > 1]
    completions, refusals = [], []
    for values in itertools.product(*choices.values()):
        chosen = dict(zip(choices, values))
        try:
            completions.append(Completion({fact: chosen[fact] for fact in open_facts}, _run(config, release, chosen)))
        except rules.Refused as refusal:
            refusals.append(str(refusal))
    if not completions:
        raise rules.Refused(refusals[0])
    return completions


def under_frameworks(run: Run, config: Config, stack: Stack) -> list[Run]:
    """The run under Trainer and under an accelerate loop, as far as those are installed."""
    lost = "gradient_accumulation_steps" not in config and config.get("train_batch_size", AUTO) == AUTO
    kinds = (True, False) if stack.transformers else (False,)
    steps = MANY_STEPS if lost else run.accumulation_steps
    frameworks = (Framework(is_trainer, stack, steps, count_is_lost=lost) for is_trainer in kinds)
    return [replace(run, framework=each) for each in frameworks] if stack.accelerate else []


def uncovered_optimizer(config: Config, release: str) -> tuple[str, str] | None:
    """The key and the name of a feature under which the plugin leaves the engine stock."""
    for path, name in rules.OTHER_OPTIMIZERS.items():
        if lookup(config, path, False) not in (False, AUTO) and release_reads(release, path):
            return path, name
    return None


def _choices(config: Config, release: str) -> dict[str, tuple[Any, ...]]:
    def exceeds_one(path: str) -> bool:
        size = lookup(config, path)
        return is_number(size) and size > 1 and release_reads(release, path)

    stages, clip = _stages(config), config.get("gradient_clipping")
    auto_experts = lookup(config, "expert_parallel.enabled") is True and release_reads(release, "expert_parallel")
    has_mesh = exceeds_one("sequence_parallel_size") and "data_parallel_size" in config
    return {
        "moe": (True,) if auto_experts else (False,) if stages == (3,) else _EITHER,
        "pipeline": _EITHER if min(stages) < 2 else (False,),
        "tensor_parallel": (True,) if exceeds_one("tensor_parallel.autotp_size") else _EITHER,
        "sequence_parallel": (True,) if has_mesh else _EITHER,
        "stage": stages,
        "precision": _precisions(config),
        "offload": _offload_devices(config),
        "fused": (False,) if lookup(config, "optimizer.type") else _EITHER,  # of the script's own optimizer
        "accumulation": _accumulation_steps(config),
        "autocast": _switch(config, "torch_autocast.enabled") if release_reads(release, "torch_autocast") else (False,),
        # Without the key, Trainer's max_grad_norm can stand in for the release's default.
        "clipping": (lookup(config, "gradient_clipping") > 0,) if is_number(clip) else _EITHER,
    }


def _switch(config: Config, path: str) -> tuple[bool, ...]:
    value = lookup(config, path, False)
    return _EITHER if value == AUTO else (bool(value),)


def _stages(config: Config) -> tuple[int, ...]:
    stage = lookup(config, "zero_optimization.stage", config.get("zero_optimization") is True)
    return (0, 1, 2, 3) if stage == AUTO else (int(stage),)


def _precisions(config: Config) -> tuple[str, ...]:
    bf16_section = "bf16" if config.get("bf16") is not None else "bfloat16"
    names = {(False, False): "fp32", (True, False): "fp16", (False, True): "bf16"}
    pairs = set(itertools.product(_switch(config, "fp16.enabled"), _switch(config, f"{bf16_section}.enabled")))
    if pairs == {(True, True)}:
        raise rules.Refused("fp16 and bf16 are both enabled. Turn one of them off.")
    return tuple(name for pair, name in names.items() if pair in pairs)


def _offload_devices(config: Config) -> tuple[str, ...]:
    default = "cpu" if _setting(config, "zero_optimization.cpu_offload", False) else "none"
    device = lookup(config, "zero_optimization.offload_optimizer.device", default)
    return ("none", "cpu") if device == AUTO else (device,)


def _accumulation_steps(config: Config) -> tuple[int, ...]:
    steps, total, micro = map(
        config.get, ("gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu")
    )
    if steps is not None and steps != AUTO:
        return (int(steps),)
    if steps is None and (total is None or micro is None):
        return (1,)
    if total is None or micro is None or AUTO in (total, micro):
        return (1, 2, MANY_STEPS)
    # DeepSpeed shares this ratio out between accumulation and the ranks, whose number no config holds.
    ratio = max(int(total // micro), 1)
    return tuple(sorted({1, 2 if ratio % 2 == 0 else 1, ratio}))


def _setting(config: Config, path: str, default: Any) -> Any:
    """For keys that no framework fills in: DeepSpeed takes their "auto" for the default."""
    value = lookup(config, path, default)
    return default if value == AUTO else value


def _run(config: Config, release: str, chosen: dict[str, Any]) -> Run:
    stage, precision = chosen["stage"], chosen["precision"]
    offload = stage > 0 and chosen["offload"] != "none"
    if name := lookup(config, "optimizer.type"):
        optimizer = rules.optimizer_class(name, lookup(config, "optimizer.params", {}), offload)
    else:
        optimizer = rules.CPU_ADAM if offload else rules.FUSED_ADAM if chosen["fused"] else "adamw"
    rules.require_optimizer(release, optimizer, stage)
    autocast: Precision | None = None
    if chosen["autocast"]:
        rules.require_autocast(release, precision)
        autocast = "fp16" if rules.DTYPES[lookup(config, "torch_autocast.dtype", "bf16")] == "fp16" else "bf16"
    default = rules.default_accumulation_precision(release, precision, stage)
    accumulation = rules.DTYPES[lookup(config, "data_types.grad_accum_dtype", default)]
    family = rules.wrapper_family(
        release, stage, precision, accumulation, chosen["offload"], optimizer, chosen["pipeline"]
    )
    return Run(
        release=release,
        family=family,
        stage=stage,
        precision=precision,
        dynamic_loss_scale=precision == "fp16" and _setting(config, "fp16.loss_scale", 0) == 0,
        accumulation_steps=chosen["accumulation"],
        accumulation_precision=accumulation,
        autocast=autocast,
        clipping=chosen["clipping"],
        offload=offload,
        overlap_comm=bool(_setting(config, "zero_optimization.overlap_comm", rules.default_overlap_comm(stage))),
        contiguous_gradients=bool(_setting(config, "zero_optimization.contiguous_gradients", True)),
        reduce_scatter=bool(_setting(config, "zero_optimization.reduce_scatter", True)),
        predivide=_setting(config, "gradient_predivide_factor", 1) != 1,
        optimizer=optimizer,
        config=config,
        traits=None,
        first_rates=(rate,) if is_number(rate := lookup(config, "optimizer.params.lr")) else (),
        **{fact: chosen[fact] for fact in MODEL_FACTS},
    )
