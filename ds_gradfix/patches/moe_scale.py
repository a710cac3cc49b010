"""Expert gradients sum the tokens of all ranks, but are divided only by the number of the expert's copies."""

from ..compat import parallel
from ..compat.experts import expert_parallel_size
from ..compat.hooks import points
from ..compat.hooks.calls import AllreduceExperts, OfParameter
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Role, Symptom
from ..utils.types import Tensor
from .patch import Affected, Patch


def shrink(gradient: Tensor, expert_group: str, adapter: OptimizerAdapter) -> None:
    gradient.detach().div_(expert_parallel_size(adapter.engine, expert_group))


def shrink_in_bucket(add: OfParameter, adapter: Zero12Adapter) -> object:
    param = add.param
    if parallel.is_expert(param) and (gradient := adapter.gradient_of(param)) is not None:
        shrink(gradient, parallel.expert_group_of(param), adapter)
        add.changes_update()
    return add.proceed()


def shrink_before_allreduce(reduce: AllreduceExperts, adapter: OptimizerAdapter) -> object:
    for name, gradients in reduce.by_expert_group.items():
        for gradient in gradients:
            shrink(gradient, name, adapter)
    reduce.changes_update()
    return reduce.proceed()


PATCH = Patch(
    name="moe-scale",
    summary="The experts' gradients are too large by the expert-parallel size.",
    affects=(
        Affected(
            (">=0.12.3,<=0.15.3",),
            "a mixture of experts under ZeRO-1/2",
            lambda run: run.moe and run.family is Family.ZERO12,
            [points.ADD_TO_BUCKET.on(shrink_in_bucket)],
            name="zero",
        ),
        Affected(
            (">=0.12.3,<=0.14.0",),
            "a mixture of experts without ZeRO-1/2",
            lambda run: run.moe and run.family is not Family.ZERO12,
            [points.ALLREDUCE_EXPERTS.on(shrink_before_allreduce)],
            name="without zero",
        ),
    ),
    harmless=False,
    provides=(Role.RESCALE_REDUCTION,),
    symptoms=(Symptom.SCALE,),
)
