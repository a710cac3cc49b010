"""Scales a user's config down to cases for the tiny model, and says what it had to change."""

from dataclasses import replace
from math import inf, nan
from typing import Any

from ..compat import config_rules
from ..configs import ConfigError, meaning
from ..configs.meaning import MANY_STEPS
from ..configs.values import AUTO, Config, is_number
from ..patches import PATCHES
from ..run_info import Run, lookup
from .frameworks.job import FrameworkJob
from .frameworks.trial import is_installed
from .replay.case import BUCKET, LOSS_SCALE, Case, InjectedFault
from .scenarios import CLIP, SCENARIOS, Scenario

OWN = "your config"  # This stands in place of a patch's name in the scenarios' ids.

# The case takes over the kept keys as they are, and has fields for the translated ones. Others are left out.
_KEPT = ("communication_data_type", "prescale_gradients", "gradient_predivide_factor", "wall_clock_breakdown")
_KEPT_IN_ZERO = (
    *("overlap_comm", "contiguous_gradients", "reduce_scatter", "use_multi_rank_bucket_allreduce"),
    *("allgather_partitions", "round_robin_gradients", "ignore_unused_parameters"),
)
_TRANSLATED = (
    *("fp16", "bf16", "bfloat16", "torch_autocast", "data_types", "zero_optimization", "optimizer", "scheduler"),
    *("gradient_clipping", "gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu"),
    *("steps_per_print", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
)
_TRANSLATED_IN_ZERO = ("stage", "offload_optimizer", "offload_param", "cpu_offload")
_SIZES = ("_size", "_threshold", "_parameters", "_distance")


class ScaledConfig:
    """A user's config as a `case`. `changes` tells the user, in sentences, how the two differ."""

    def __init__(self, config: Config, release: str) -> None:
        zero = config.get("zero_optimization")
        self._config = {**config, "zero_optimization": zero if isinstance(zero, dict) else {"stage": int(bool(zero))}}
        self._release = release
        self.changes = [
            f"The model is tiny, so the micro-batch is 4, buckets hold {BUCKET} elements, and there are 2 ranks.",
            "A pipeline, experts and tensor parallelism are left out. `ds-gradfix verify` without a config has them.",
        ]
        self.optimizer = ""
        self.case = self._translate()
        if is_installed(self._trainer_job):
            self.changes.append("The installed Trainer runs your ZeRO settings in fp32, and is compared with DDP.")

    def scenarios(self) -> list[Scenario]:
        case = self.case
        variants = {
            "healthy": case,
            "nan-on-one-rank": replace(case, fault=InjectedFault(nan)),
            "inf-in-first-micro-batch": replace(case, fault=InjectedFault(inf, rank=0, param="stem.bias", micro=0)),
            "norm-overflows": replace(case, fault=InjectedFault(1e25)),
            "driven-as-by-trainer": replace(case, boundaries="trainer"),
            "layer-unused-in-a-step": replace(case, unused="step"),
            "layer-frozen-later": replace(case, frozen_later=("middle",), steps=2),
            "resume": replace(case, resume_at=2),
        }
        jobs = {"driven-as-by-trainer": self._trainer_job} if is_installed(self._trainer_job) else {}
        return [Scenario(OWN, name, variant, job=jobs.get(name)) for name, variant in variants.items()]

    @property
    def _trainer_job(self) -> FrameworkJob:
        """Each epoch ends with a step that has fewer micro-batches than the others."""
        case, steps = self.case, self.case.accumulation
        return FrameworkJob(
            stage=case.stage,
            offload=case.offload,
            accumulation=steps,
            micro_batches=steps + 1,
            epochs=2,
            clip=case.clip,
            zero=case.zero,
        )

    def special_scenarios(self, run: Run) -> list[Scenario]:
        """A replay cannot show races, 1-bit compression or Muon, so those patches' own scenarios run instead."""
        run = replace(run, optimizer=self.optimizer or run.optimizer)
        needed = {patch.name for patch in PATCHES if patch.needed(run)}
        return [each for each in SCENARIOS if each.runner and each.patch in needed and each.can_run(run.release)]

    def _pick(self, what: str, values: tuple[Any, ...], preferred: Any = None) -> Any:
        """Picks one of the values that the config leaves open: the preferred one, or else the last."""
        value = preferred if preferred in values else values[-1]
        if len(values) > 1:
            self.changes.append(f"{what} is left open; taken as {str(value).lower()}.")
        return value

    def _translate(self) -> Case:
        config = self._config
        stage = self._pick("zero_optimization.stage", meaning.stages(config), 2)
        precision = self._pick("The precision", self._precisions(), "bf16")
        offload = self._offloads("offload_optimizer", meaning.offload_devices(config))
        accumulation = self._pick("gradient_accumulation_steps", meaning.accumulation_steps(config))
        if accumulation > MANY_STEPS:
            self.changes.append(f"gradient_accumulation_steps is {MANY_STEPS} instead of {accumulation}.")
        dynamic = precision == "fp16" and not meaning.setting(config, "fp16.loss_scale", 0)
        if precision == "fp16":
            growth = ", and grows after every good step" if dynamic else ""
            self.changes.append(f"The loss scale starts at {LOSS_SCALE}{growth}.")
        autocast = self._pick("torch_autocast.enabled", meaning.switch(config, "torch_autocast.enabled"), False)
        zero = self._kept("zero_optimization.", _KEPT_IN_ZERO, _TRANSLATED_IN_ZERO)
        device = lookup(config, "zero_optimization.offload_param.device", "none")
        if stage == 3 and self._offloads("offload_param", ("none", "cpu") if device == AUTO else (device,)):
            zero["offload_param"] = {"device": "cpu"}
        top = self._kept("", _KEPT, _TRANSLATED)
        return Case(
            stage=stage,
            precision=precision,
            fused=self._optimizer_is_fused(offload),
            offload=offload and stage > 0,
            optimizer="adam",
            weight_decay=0.01,
            groups=2,
            clip=self._clip_limit(),
            scale_window=1 if dynamic else None,
            accumulation=min(accumulation, MANY_STEPS),
            accumulation_dtype=config_rules.DTYPES.get(lookup(self._config, "data_types.grad_accum_dtype")),
            communication_dtype=config_rules.DTYPES.get(str(top.get("communication_data_type")).replace("bfp", "bf")),
            autocast=meaning.autocast_precision(config) if autocast else None,
            zero=zero,
            config=top,
        )

    def _precisions(self) -> tuple[str, ...]:
        try:
            return meaning.precisions(self._config)
        except config_rules.Refused as refusal:
            raise ConfigError(f"DeepSpeed will not start with this config. {refusal}") from None

    def _offloads(self, what: str, devices: tuple[str, ...]) -> bool:
        path = f"zero_optimization.{what}"
        device = self._pick(f"{path}.device", devices)
        if device == "nvme":
            self.changes.append(f"{path} goes to the CPU instead of NVMe.")
        return bool(device != "none")

    def _clip_limit(self) -> float:
        given = lookup(self._config, "gradient_clipping", config_rules.default_clip_limit(self._release))
        limit = self._pick("gradient_clipping", (0.0, 1.0) if given == AUTO else (given,))
        if not is_number(limit):
            self.changes.append("gradient_clipping is not a number, and is left out.")
        elif limit > 0:
            self.changes.append(f"gradient_clipping is {CLIP} instead of {limit:g}, so that every step is clipped.")
            return CLIP
        return 0.0

    def _optimizer_is_fused(self, offload: bool) -> bool:
        name = lookup(self._config, "optimizer.type")
        if name is not None:
            self.optimizer = config_rules.optimizer_class(name, lookup(self._config, "optimizer.params", {}), offload)
        self.changes.append(
            "The optimizer is AdamW with a large eps and its own schedule, so that errors of scale show."
        )
        return self.optimizer in (config_rules.FUSED_ADAM, "onebitadam", "zerooneadam")

    def _kept(self, prefix: str, kept: tuple[str, ...], translated: tuple[str, ...]) -> dict[str, Any]:
        section = lookup(self._config, prefix.rstrip(".")) if prefix else self._config
        given = {key: value for key, value in section.items() if value not in (None, AUTO)}
        others = [key for key in given if key not in kept + translated and not (prefix and key.endswith(_SIZES))]
        if others:
            self.changes.append(f"Left out: {', '.join(ascii(prefix + key)[1:-1] for key in others)}.")
        return {key: value for key, value in given.items() if key in kept}
