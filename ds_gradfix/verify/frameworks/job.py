"""Describes one small run under Trainer or accelerate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

MICRO_BATCH = 2
RANKS = 2


@dataclass(frozen=True)
class FrameworkJob:
    """The stored results are keyed by these fields' names and values, so renaming one discards its results."""

    # "trainer", "accumulate" for a loop inside accelerator.accumulate(), or "by_hand" for one that accumulates itself.
    # Three more: "counting" leaves accumulate() out, "clipping" has its limit only in the script, and "two_counts" has
    # another count in the config.
    loop: str = "trainer"
    subclass: Callable[[Any], Any] | None = None  # Given Trainer, it returns the subclass to train with.
    stage: int = 2
    lora: bool = False
    only_adapters: bool = False  # Nothing else trains, so Trainer's group without weight decay is empty.
    checkpointing: bool = False  # It is non-reentrant.
    skips_experts: bool = False  # The model is one whose MoE block does so in the installed transformers.
    moe: bool = False  # The model is Qwen3-MoE instead of Llama.
    pretrained: bool = False  # The model is a saved Mixtral, which from_pretrained() loads under ZeRO-3.
    offload: bool = False  # Such a job uses AdamW, which accelerate replaces. The others use SGD.
    accumulation: int = 3
    count_in_config: bool = True
    micro_batches: int = 9  # per rank and epoch
    epochs: int = 1
    clip: float = 0.0
    schedule: str = "linear"
    resume_at: int | None = None
    sections: Mapping[str, Any] = field(default_factory=dict, hash=False)  # further sections of DeepSpeed's config
    exports: bool = False  # It ends with Trainer's save_model(), and is judged by the weights in that file.
    zero: Mapping[str, Any] = field(default_factory=dict, hash=False)  # merged into zero_optimization

    @property
    def libraries(self) -> tuple[str, ...]:
        needed = {"accelerate": True, "transformers": self.loop == "trainer", "peft": self.lora}
        return tuple(name for name, is_needed in needed.items() if is_needed)

    @property
    def learning_rate(self) -> float:
        return 0.2 if self.offload else 0.1

    def deepspeed_config(self) -> dict[str, Any]:
        zero = {"stage": self.stage, "reduce_bucket_size": 2000, "allgather_bucket_size": 10000, **self.zero}
        if self.stage == 3:
            zero.update(stage3_prefetch_bucket_size=2000, stage3_param_persistence_threshold=20)
        if self.offload:
            zero["offload_optimizer"] = {"device": "cpu"}
        config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": self.clip}
        if self.count_in_config:
            config["gradient_accumulation_steps"] = self.accumulation if self.loop == "by_hand" else "auto"
        if self.loop == "clipping":
            config["gradient_clipping"] = "auto"
        elif self.loop == "two_counts":
            config["gradient_accumulation_steps"] = self.accumulation - 1
        return {**config, **self.sections}
