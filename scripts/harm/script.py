"""A user's training script, as data."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

STEPS = 25  # By then, every callback that acts only in the first steps has finished.
NAN_STEP = 6  # counts from 0


@dataclass(frozen=True)
class Script:
    model: str = "mlp"
    adapter: str | None = None  # one of PEFT's
    optimizer: str = "adamw"
    stage: int = 2
    precision: str = "bf16"
    offload: str | None = None  # cpu or nvme
    hpz: bool = False
    ranks: int = 2
    accumulation: int = 1
    clip: float = 1.0
    compiled: str | None = None  # what torch.compile is applied to
    habits: tuple[str, ...] = ()
    nan: bool = False  # The last rank's loss is NaN in one step.
    seed: int = 0

    def __repr__(self) -> str:
        changed = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        return f"Script({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def deepspeed_config(self, folder: str) -> dict[str, Any]:
        zero: dict[str, Any] = {"stage": self.stage, "reduce_bucket_size": 4000, "allgather_bucket_size": 10**5}
        if self.stage == 3:
            zero.update(stage3_prefetch_bucket_size=4000, stage3_param_persistence_threshold=32)
        if self.offload:
            zero["offload_optimizer"] = {"device": self.offload, "nvme_path": folder}
        if self.hpz:
            zero["zero_hpz_partition_size"] = 2
        half = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "initial_scale_power": 7, "hysteresis": 1}}
        return {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.clip,
            "steps_per_print": 10**9,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": zero,
            "aio": {"block_size": 256},  # Anything smaller is not swapped out.
            **{name: section for name, section in half.items() if name == self.precision},
        }

    def true_warnings(self) -> list[str]:
        """Parts of the warnings that this script deserves. Any other warning counts as harm."""
        return [f"Step {NAN_STEP + 1} was skipped"] if self.nan else []

    def repairs(self) -> set[str]:
        """The patches whose defect this script brings about, where they are active. Only these may change a bit."""
        habits = set(self.habits)
        freezes = bool(habits & {"freeze_for_a_while", "thaw_late", "swap_adapters", "optimize_frozen"})
        met = {
            # The config alone brings these about.
            "init-step fp16-loss-scale fp16-early-return bf16-stage0 unreduced-gradients fp32-clip": True,
            "zero2-accumulation offload-accumulation gas-scaling": self.accumulation > 1,
            "zero-grad": "zero_grad" in habits and self.accumulation > 1 and self.stage < 2,
            "frozen-params stale-gradients": freezes,
            "stale-gradients": self.offload == "nvme" and "spare_head" in habits,  # The swap buffers are shared.
            # These optimizers mix the elements of a flat buffer, so the spare layer's decay reaches the others.
            "unused-params": "spare_head" in habits and self.optimizer in ("adafactor", "prodigy"),
            "nonfinite-skip": self.nan and self.precision != "fp16",  # An optimizer that uses signs survives it.
            "fp32-buffers": self.model in ("llama", "moe") and self.precision != "fp32",  # These have RoPE.
            # BF16_Optimizer goes on updating the flat buffer that the weight has left.
            "weight-edits": "move_data" in habits and self.stage == 0 and self.precision == "bf16",
            "sparse-gradients": self.model == "sparse",
        }
        return {name for names, condition in met.items() if condition for name in names.split()}
