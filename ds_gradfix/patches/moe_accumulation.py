"""Without ZeRO, each reduction divides the experts' whole gradient, also the part that an earlier one has divided."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.seams import Seam
from ..facts import ZERO_FAMILIES
from .patch import EVERY_RELEASE, Patch


@dataclass
class _Reduced:
    gradients: list[Any] = field(default_factory=list)  # DeepSpeed's own tensors
    set_aside: list[tuple[Any, Any]] = field(default_factory=list)  # each with its earlier content

    def put_back(self) -> None:
        for gradient, earlier in self.set_aside:
            gradient.add_(earlier)
        self.gradients, self.set_aside = [], []


def set_reduced_part_aside(backward: Call, optimizer: OptimizerAdapter) -> object:
    memory = backward.memory(_Reduced)
    if memory.gradients:
        memory.set_aside = [(gradient, gradient.clone()) for gradient in memory.gradients]
        while memory.gradients:
            memory.gradients.pop().zero_()
        backward.acted()
    return backward.proceed()


def note_reduced(reduce: Call, optimizer: OptimizerAdapter) -> object:
    result = reduce.proceed()
    memory = reduce.memory(_Reduced)
    memory.put_back()
    memory.gradients = [gradient.detach() for gradients in reduce.first.values() for gradient in gradients]
    return result


def start_afresh(call: Call, optimizer: OptimizerAdapter) -> object:
    call.memory(_Reduced).put_back()
    return call.proceed()


PATCH = Patch(
    name="moe-accumulation",
    summary="The experts' earlier micro-batches are divided by the expert-parallel size again with each later one.",
    releases=EVERY_RELEASE,
    trigger="a mixture of experts without ZeRO",
    needed=lambda run: run.moe and run.family not in ZERO_FAMILIES,
    hooks={
        Seam.BACKWARD: set_reduced_part_aside,
        Seam.ALLREDUCE_EXPERTS: note_reduced,
        Seam.MODEL_STEP: start_afresh,
        Seam.ZERO_GRAD: start_afresh,
    },
    occasion="a step has several backwards that all count as the boundary",
)
