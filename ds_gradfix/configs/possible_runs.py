"""Lists every run that a config can become, once its "auto" values, the optimizer and the model are known."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from ..compat import config_rules as rules
from ..compat.config_keys import release_reads
from ..run_info import Precision, Run, lookup
from . import meaning
from .meaning import EITHER, setting
from .values import AUTO, Config, is_number

MODEL_FACTS = ("moe", "pipeline", "tensor_parallel", "sequence_parallel")


@dataclass(frozen=True)
class PossibleRun:
    """A run, with the value that it assumes for each fact that the config leaves open."""

    assumed: dict[str, Any]
    run: Run

    @property
    def plain_model(self) -> bool:
        """Whether it assumes no parallelism beyond what the config shows."""
        return not any(self.assumed.get(fact) for fact in MODEL_FACTS)


def possible_runs(config: Config, release: str) -> list[PossibleRun]:
    """Return the combinations that DeepSpeed accepts. Raise Refused if there is none."""
    choices = _choices(config, release)
    open_facts = [fact for fact, values in choices.items() if len(values) > 1]
    runs, refusals = [], []
    for values in itertools.product(*choices.values()):
        chosen = dict(zip(choices, values))
        try:
            runs.append(PossibleRun({fact: chosen[fact] for fact in open_facts}, _run(config, release, chosen)))
        except rules.Refused as refusal:
            refusals.append(str(refusal))
    if not runs:
        raise rules.Refused(refusals[0])
    return runs


def uncovered_optimizer(config: Config, release: str) -> tuple[str, str] | None:
    """Return the key and the name of a feature under which the plugin leaves the engine stock."""
    for path, name in rules.OTHER_OPTIMIZERS.items():
        if lookup(config, path, False) not in (False, AUTO) and release_reads(release, path):
            return path, name
    return None


def _choices(config: Config, release: str) -> dict[str, tuple[Any, ...]]:
    def exceeds_one(path: str) -> bool:
        size = lookup(config, path)
        return is_number(size) and size > 1 and release_reads(release, path)

    stages, clip = meaning.stages(config), config.get("gradient_clipping")
    auto_experts = lookup(config, "expert_parallel.enabled") is True and release_reads(release, "expert_parallel")
    has_mesh = exceeds_one("sequence_parallel_size") and "data_parallel_size" in config
    return {
        "moe": (True,) if auto_experts else (False,) if stages == (3,) else EITHER,
        "pipeline": EITHER if min(stages) < 2 else (False,),
        "tensor_parallel": (True,) if exceeds_one("tensor_parallel.autotp_size") else EITHER,
        "sequence_parallel": (True,) if has_mesh else EITHER,
        "stage": stages,
        "precision": meaning.precisions(config),
        "offload": meaning.offload_devices(config),
        "fused": (False,) if lookup(config, "optimizer.type") else EITHER,  # The script may bring FusedAdam.
        "accumulation": meaning.accumulation_steps(config),
        "autocast": meaning.switch(config, "torch_autocast.enabled")
        if release_reads(release, "torch_autocast")
        else (False,),
        # Without the key, Trainer's max_grad_norm can stand in for the release's default.
        "clipping": (lookup(config, "gradient_clipping") > 0,) if is_number(clip) else EITHER,
    }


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
        autocast = meaning.autocast_precision(config)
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
        dynamic_loss_scale=precision == "fp16" and setting(config, "fp16.loss_scale", 0) == 0,
        accumulation_steps=chosen["accumulation"],
        accumulation_precision=accumulation,
        autocast=autocast,
        clipping=chosen["clipping"],
        offload=offload,
        overlap_comm=bool(setting(config, "zero_optimization.overlap_comm", rules.default_overlap_comm(stage))),
        contiguous_gradients=bool(setting(config, "zero_optimization.contiguous_gradients", True)),
        reduce_scatter=bool(setting(config, "zero_optimization.reduce_scatter", True)),
        predivide=setting(config, "gradient_predivide_factor", 1) != 1,
        optimizer=optimizer,
        config=config,
        features=None,
        initial_lrs=(lr,) if is_number(lr := lookup(config, "optimizer.params.lr")) else (),
        **{fact: chosen[fact] for fact in MODEL_FACTS},
    )
