"""Describes one small training run: its config, its model, its training loop and its fault."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

MICRO_BATCH = 4
BUCKET = 64  # elements. A backward fills a few buckets, and the head does not fit into one.
LOSS_SCALE = 128
# The allowed relative error of a tensor's update, by the lowest precision that the gradient passes through.
TOLERANCES = {"fp32": 2e-4, "fp16": 2.5e-3, "bf16": 2e-2}


@dataclass(frozen=True)
class InjectedFault:
    """Overwrites one element of one gradient, on one data-parallel rank."""

    value: float
    step: int = 1  # counts from 0
    rank: int = -1
    param: str = "head.weight"
    element: int = -1
    micro: int | None = None  # None for every micro-batch


@dataclass(frozen=True)
class Case:
    """The stored results are keyed by these fields' names and values, so renaming one discards its results."""

    stage: int = 0
    precision: str = "fp32"
    fused: bool = False  # DeepSpeed treats the optimizer as FusedAdam.
    offload: bool = False
    ranks: int = 2
    steps: int = 3
    seed: int = 0

    optimizer: str = "sgd"  # sgd, momentum or adam
    weight_decay: float = 0.0
    groups: int = 1
    clip: float = 0.0
    scale_window: int | None = None  # In fp16, None makes the loss scale static.
    # One of DeepSpeed's Warmup schedulers, "inherited" for WarmupLR without learning rates, or None for a LambdaLR.
    scheduler: str | None = None

    accumulation: int = 1
    # How the engine learns which micro-batch is the last of a step:
    #   auto          It counts them.
    #   manual        The script calls set_gradient_accumulation_boundary.
    #   no_sync       The script also runs the other micro-batches under no_sync().
    #   trainer       As manual, but the script divides the loss itself.
    #   unconfigured  As trainer, but the config says that there is no accumulation.
    #   repeated      It does not. Every backward counts as the last, and the script steps after several.
    boundaries: str = "auto"
    accumulation_dtype: str | None = None
    communication_dtype: str | None = None
    autocast: str | None = None
    # Where the loss comes from:
    #   inside   The forward returns it.
    #   outside  The script computes it from the output.
    #   penalty  As outside, plus a term on a weight.
    #   twice    It averages two forwards, of which only one uses the optional layer.
    loss: str = "inside"

    # The script calls zero_grad() on this before each micro-batch: engine, model, wrapper, or its own optimizer.
    zero_grad: str | None = None
    discards: bool = False  # Each step begins with a backward, which the first of those calls is to discard.
    script_clips: bool = False  # The limit is not in the config, but in a call of torch's clip_grad_norm_.

    frozen: tuple[str, ...] = ()  # These layers are frozen before initialize(), and still given to the optimizer.
    frozen_group: bool = False  # They make up the first parameter group.
    frozen_later: tuple[str, ...] = ()  # These layers are frozen in step 1 only.
    # The part of that step in which they are: step, first_micro, last_micro, or after_backward (until the update).
    frozen_during: str = "step"
    # When the optional layer is left out: step, first_micro, last_micro, rank, rank_and_last_micro, random or always.
    unused: str | None = None
    tied: bool = False
    empty_param: bool = False
    checkpointing: str | None = None  # reentrant or nonreentrant
    pipeline: int = 0  # stages
    experts: int = 0  # expert-parallel size
    tensor_parallel: int = 0
    routed: bool = False  # The experts are ordinary modules, and a forward calls only the chosen ones.

    fault: InjectedFault | None = None
    zero_loss_at: int | None = None
    resume_at: int | None = None  # Before this step, the script saves, builds a new engine, and loads.
    resume_clip: float | None = None
    load: str = "whole"  # or weights (no optimizer state), module (load_module_only), or universal
    earlier_tag: bool = False  # The folder also holds a later checkpoint than the one that is loaded.
    saved_ranks: int | None = None  # the world size until the resume
    edit_at: int | None = None  # Before this step, the script writes to some weights.
    edit: str = "set"  # or swap, which puts the weights back as an EMA does
    earlier_engine: Case | None = None  # This engine is built first, in the same process.

    zero: Mapping[str, Any] = field(default_factory=dict)  # merged into zero_optimization
    config: Mapping[str, Any] = field(default_factory=dict)  # merged into the top level

    def __repr__(self) -> str:
        defaults: dict[str, object] = {
            each.name: {} if each.default is MISSING else each.default for each in fields(self)
        }
        return f"Case({', '.join(f'{k}={getattr(self, k)!r}' for k, v in defaults.items() if getattr(self, k) != v)})"

    @property
    def replicas(self) -> int:
        return self.ranks // (self.pipeline or 1) // (self.tensor_parallel or 1)

    @property
    def tolerance(self) -> float:
        on_the_way = (self.precision, self.accumulation_dtype, self.communication_dtype, self.autocast)
        return max(TOLERANCES[name] for name in on_the_way if name)

    @property
    def caller_divides(self) -> bool:
        return self.boundaries in ("trainer", "unconfigured", "repeated")

    def clip_at(self, step: int) -> float:
        resumed = self.resume_at is not None and step >= self.resume_at
        return self.resume_clip if resumed and self.resume_clip is not None else self.clip

    def is_frozen(self, step: int, micro: int, after_backward: bool) -> bool:
        """Whether the layers in `frozen_later` are frozen at this moment."""
        last = micro == self.accumulation - 1
        parts = {"step": True, "first_micro": micro == 0, "last_micro": last, "after_backward": after_backward}
        return step == 1 and parts[self.frozen_during]

    def uses_optional(self, step: int, micro: int, replica: int) -> bool:
        left_out = {
            "step": step == 1 + (self.fault is not None and self.fault.step == 1),
            "first_micro": step > 0 and micro == 0,
            "last_micro": step > 0 and micro == self.accumulation - 1,
            "rank": replica == 0,
            "rank_and_last_micro": step > 0 and (replica == 0 or micro == self.accumulation - 1),
            "random": random.Random(f"{self.seed} {step} {micro} {replica}").random() < 0.5,
            "always": True,
        }
        return not left_out.get(self.unused or "", False)

    def deepspeed_config(self, step: int = 0) -> dict[str, Any]:
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": MICRO_BATCH,
            "gradient_accumulation_steps": 1 if self.boundaries in ("unconfigured", "repeated") else self.accumulation,
            "gradient_clipping": 0.0 if self.script_clips else self.clip_at(step),
            "steps_per_print": 10**9,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": BUCKET, "allgather_bucket_size": 1000},
        }
        zero = config["zero_optimization"]
        if self.stage == 3:
            zero.update(stage3_prefetch_bucket_size=BUCKET, stage3_param_persistence_threshold=8)
        if self.offload:
            zero["offload_optimizer"] = {"device": "cpu"}
        zero.update(self.zero)
        if self.precision == "bf16":
            config["bf16"] = {"enabled": True}
        elif self.precision == "fp16" and self.scale_window is None:
            config["fp16"] = {"enabled": True, "loss_scale": LOSS_SCALE}
        elif self.precision == "fp16":
            power = LOSS_SCALE.bit_length() - 1
            config["fp16"] = dict(
                enabled=True, initial_scale_power=power, loss_scale_window=self.scale_window, hysteresis=1
            )
        if self.load == "universal" and step:
            config["checkpoint"] = {"load_universal": True}
        if self.accumulation_dtype:
            config["data_types"] = {"grad_accum_dtype": self.accumulation_dtype}
        if self.communication_dtype:
            config["communication_data_type"] = self.communication_dtype
        if self.autocast:
            dtype = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}[self.autocast]
            config["torch_autocast"] = {"enabled": True, "dtype": dtype}
        return copy.deepcopy({**config, **self.config})
