"""Scenarios for the defects between a framework and DeepSpeed."""

from dataclasses import replace
from typing import Any

from ...utils.lazy import torch
from ...utils.types import Module, Tensor
from ..frameworks.job import FrameworkJob
from .scenario import under_framework

_UNEVEN = FrameworkJob(micro_batches=5, epochs=3, clip=0.3, schedule="cosine")
_OFFLOADED = FrameworkJob(offload=True, accumulation=1, micro_batches=4, resume_at=1)


def with_own_step(base: Any) -> Any:
    class OwnStep(base):
        """Many forks copied this method from a Trainer that did not yet tell DeepSpeed not to divide the loss."""

        def training_step(self, model: Module, inputs: dict[str, Tensor], *count: Tensor) -> Tensor:
            model.train()
            counted = {"num_items_in_batch": count[0]} if count else {}
            loss = self.compute_loss(model, self._prepare_inputs(inputs), **counted)
            self.accelerator.backward(loss)
            return loss.detach()

    return OwnStep


def with_two_rates(base: Any) -> Any:
    class TwoRates(base):
        def create_optimizer(self, *model: Module) -> Any:
            first, *others = (param for param in self.model.parameters() if param.requires_grad)
            groups = [{"params": [first], "lr": self.args.learning_rate / 4}, {"params": others}]
            self.optimizer = torch.optim.SGD(groups, self.args.learning_rate)
            return self.optimizer

    return TwoRates


def with_two_backwards(base: Any) -> Any:
    class Twice(base):
        def training_step(self, *arguments: Any) -> Tensor:
            return super().training_step(*arguments) + super().training_step(*arguments)

    return Twice


_SHORT = FrameworkJob(accumulation=1, micro_batches=3)
_FLAT = {"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.1, "warmup_max_lr": "auto"}}}
_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}

SCENARIOS = [
    under_framework("trainer-scheduler", "cosine", replace(_SHORT, schedule="cosine", sections=_FLAT)),
    under_framework(
        "trainer-scheduler",
        "rates",
        replace(_SHORT, schedule="constant", subclass=with_two_rates, sections=_FLAT),
        "rates",
    ),
    under_framework("trainer-optimizer", "sgd", replace(_SHORT, sections=_ADAM)),
    under_framework("short-window", "short-epoch", FrameworkJob(micro_batches=2, epochs=2)),
    under_framework("early-update", "two-backwards", FrameworkJob(subclass=with_two_backwards, micro_batches=6)),
    under_framework("early-update", "clipping", FrameworkJob("clipping", clip=0.01)),
    under_framework("accelerate-count", "zero2", FrameworkJob("counting")),
    under_framework("two-counts", "zero2", FrameworkJob("two_counts")),
    under_framework("trainer-prepare", "zero2", FrameworkJob(accumulation=1, micro_batches=3)),
    under_framework("missing-accumulation", "trainer", FrameworkJob(count_in_config=False), "trainer"),
    under_framework("missing-accumulation", "accelerate", FrameworkJob("accumulate", count_in_config=False), "loop"),
    under_framework("short-window", "lora-zero2", replace(_UNEVEN, lora=True)),
    under_framework("short-window", "full-zero3", replace(_UNEVEN, stage=3)),
    under_framework("short-window", "accelerate", replace(_UNEVEN, loop="accumulate", stage=2)),
    under_framework("double-division", "full-zero2", FrameworkJob(), "trainer"),
    under_framework("double-division", "lora-zero3", FrameworkJob(stage=3, lora=True), "trainer"),
    under_framework("double-division", "own-step", FrameworkJob(subclass=with_own_step), "own"),
    under_framework("resume-schedule", "full-zero2-offload", _OFFLOADED, "trainer"),
    under_framework("resume-schedule", "lora-zero3-offload", replace(_OFFLOADED, stage=3, lora=True), "trainer"),
    under_framework("resume-schedule", "lora-zero2", FrameworkJob(stage=2, lora=True, resume_at=1), "trainer"),
    under_framework("resume-schedule", "full-zero3", FrameworkJob(stage=3, resume_at=1), "trainer"),
    under_framework("resume-schedule", "accelerate-offload", replace(_OFFLOADED, loop="accumulate"), "loop"),
]
