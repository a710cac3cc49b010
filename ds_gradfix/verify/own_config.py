"""Scales a user's config down to cases for the tiny model, and says what it had to change."""

from __future__ import annotations

from dataclasses import replace
from math import inf, nan
from typing import Any

from ..compat import config_rules
from ..configs.values import AUTO, Config, is_number, lookup
from ..facts import Run
from ..patches import PATCHES
from .frameworks.job import FrameworkJob
from .frameworks.trial import is_installed
from .replay.case import BUCKET, LOSS_SCALE, Case, Fault
from .scenarios import CLIP, SCENARIOS, Scenario

OWN = "your config"  # in place of a patch's name

_MOST_MICRO_BATCHES = 3  # a first, a middle and a last one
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
            "nan-on-one-rank": replace(case, fault=Fault(nan)),
            "inf-in-first-micro-batch": replace(case, fault=Fault(inf, rank=0, param="stem.bias", micro=0)),
            "norm-overflows": replace(case, fault=Fault(1e25)),
            "driven-as-by-trainer": replace(case, boundaries="trainer"),
            "layer-unused-in-a-step": replace(case, unused="step"),
            "layer-frozen-later": replace(case, frozen_later=("middle",), steps=2),
            "resume": replace(case, resume_at=2),
        }
        jobs = {"driven-as-by-trainer": self._trainer_job} if is_installed(self._trainer_job) else {}
        return [Scenario(OWN, name, variant, job=jobs.get(name)) for name, variant in variants.items()]

    @property
    def _trainer_job(self) -> FrameworkJob:
        """Its second window is a short one."""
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
        """Races, 1-bit compression and Muon do not show in a replay, so their patches' own scenarios stand in."""
        run = replace(run, optimizer=self.optimizer or run.optimizer)
        needed = {patch.name for patch in PATCHES if patch.needed(run)}
        return [each for each in SCENARIOS if each.runner and each.patch in needed and each.can_run(run.release)]

    def _value(self, path: str, default: Any, auto: Any) -> Any:
        value = lookup(self._config, path, default)
        if value == AUTO:
            self.changes.append(f'{path} is "auto"; taken as {str(auto).lower()}.')
        return auto if value == AUTO else value

    def _translate(self) -> Case:
        stage = int(self._value("zero_optimization.stage", 0, 2))
        precision = self._precision()
        offload = self._offloads("offload_optimizer") or bool(lookup(self._config, "zero_optimization.cpu_offload"))
        accumulation = int(self._value("gradient_accumulation_steps", 1, _MOST_MICRO_BATCHES))
        if accumulation > _MOST_MICRO_BATCHES:
            self.changes.append(f"gradient_accumulation_steps is {_MOST_MICRO_BATCHES} instead of {accumulation}.")
        dynamic = precision == "fp16" and not self._value("fp16.loss_scale", 0, 0)
        if precision == "fp16":
            growth = ", and grows after every good step" if dynamic else ""
            self.changes.append(f"The loss scale starts at {LOSS_SCALE}{growth}.")
        autocast = self._value("torch_autocast.enabled", False, False) and lookup(
            self._config, "torch_autocast.dtype", "fp16"
        )
        zero = self._kept("zero_optimization.", _KEPT_IN_ZERO, _TRANSLATED_IN_ZERO)
        if stage == 3 and self._offloads("offload_param"):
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
            accumulation=min(accumulation, _MOST_MICRO_BATCHES),
            accumulation_dtype=config_rules.DTYPES.get(lookup(self._config, "data_types.grad_accum_dtype")),
            communication_dtype=config_rules.DTYPES.get(str(top.get("communication_data_type")).replace("bfp", "bf")),
            autocast=config_rules.DTYPES[autocast] if autocast else None,
            zero=zero,
            config=top,
        )

    def _precision(self) -> str:
        fp16_is_set = lookup(self._config, "fp16.enabled") is True
        if any(self._value(f"{key}.enabled", False, not fp16_is_set) for key in ("bf16", "bfloat16")):
            self._value("fp16.enabled", False, False)
            return "bf16"
        return "fp16" if self._value("fp16.enabled", False, True) else "fp32"

    def _offloads(self, what: str) -> bool:
        path = f"zero_optimization.{what}"
        device = self._value(f"{path}.device", "none", "cpu")
        if device == "nvme":
            self.changes.append(f"{path} goes to the CPU instead of NVMe.")
        return bool(device != "none")

    def _clip_limit(self) -> float:
        limit = self._value("gradient_clipping", config_rules.default_clip_limit(self._release), 1.0)
        if not is_number(limit):
            self.changes.append("gradient_clipping is not a number, and is left out.")
        elif limit > 0:
            self.changes.append(f"gradient_clipping is {CLIP} instead of {limit:g}, so that it sets in.")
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
