from __future__ import annotations

from typing import Any

from ...utils.types import Module, Tensor
from ..frameworks.job import FrameworkJob
from .scenario import under_framework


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


SCENARIOS = [
    under_framework("double-division", "full-zero2", FrameworkJob(), "trainer"),
    under_framework("double-division", "lora-zero3", FrameworkJob(stage=3, lora=True), "trainer"),
    under_framework("double-division", "own-step", FrameworkJob(subclass=with_own_step), "own"),
]
