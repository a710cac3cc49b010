"""Without ZeRO, each reduction divides the experts' whole gradient, also the part that an earlier one has divided."""

from dataclasses import dataclass, field

from ..compat.hooks import Call, points
from ..compat.hooks.calls import AllreduceExperts
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import ZERO_FAMILIES, Symptom
from ..utils.types import Tensor
from .patch import EVERY_RELEASE, Affected, Patch


@dataclass
class _Reduced:
    gradients: list[Tensor] = field(default_factory=list)  # These are DeepSpeed's own tensors.
    set_aside: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each gradient has its earlier content.

    def put_back(self) -> None:
        for gradient, earlier in self.set_aside:
            gradient.add_(earlier)
        self.gradients, self.set_aside = [], []


def set_reduced_part_aside(backward: Call, adapter: OptimizerAdapter) -> object:
    memory = backward.memory(_Reduced)
    if memory.gradients:
        memory.set_aside = [(gradient, gradient.clone()) for gradient in memory.gradients]
        while memory.gradients:
            memory.gradients.pop().zero_()
        backward.changes_update()
    return backward.proceed()


def note_reduced(reduce: AllreduceExperts, adapter: OptimizerAdapter) -> object:
    result = reduce.proceed()
    memory = reduce.memory(_Reduced)
    memory.put_back()
    memory.gradients = [gradient.detach() for gradients in reduce.by_expert_group.values() for gradient in gradients]
    return result


def put_reduced_part_back(call: Call, adapter: OptimizerAdapter) -> object:
    call.memory(_Reduced).put_back()
    return call.proceed()


PATCH = Patch(
    name="moe-accumulation",
    summary="Each micro-batch divides the experts' earlier gradients by the expert-parallel size again.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "a mixture of experts without ZeRO",
            lambda run: run.moe and run.family not in ZERO_FAMILIES,
            [
                points.BACKWARD.on(set_reduced_part_aside),
                points.ALLREDUCE_EXPERTS.on(note_reduced),
                points.MODEL_STEP.on(put_reduced_part_back),
                points.ZERO_GRAD.on(put_reduced_part_back),
            ],
        ),
    ),
    precondition="a step has several backwards that all count as the boundary",
    symptoms=(Symptom.MICRO_BATCHES,),
)
