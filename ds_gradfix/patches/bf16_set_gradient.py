"""safe_set_full_grad writes to the bf16 `.grad`, while BF16_Optimizer steps on its own fp32 sum."""

from ..compat.hooks import points
from ..compat.hooks.loop_calls import FullGradient, NewFullGradient
from ..compat.optimizers.bf16 import Bf16Adapter
from ..run_info import Family
from .patch import Affected, Patch


def read_sum(get: FullGradient, adapter: Bf16Adapter) -> object:
    """What the script sets is mostly computed from what it gets, so that must be the whole gradient too."""
    total = adapter.sum_of(get.param) if adapter.step.backwards else None
    return get.proceed() if total is None else total.view_as(get.param).clone()


def write_sum(write: NewFullGradient, adapter: Bf16Adapter) -> object:
    total = adapter.sum_of(write.param) if adapter.step.backwards else None
    if total is None:
        return write.proceed()
    adapter.step.note_gradient_write()
    total.view_as(write.param).copy_(write.value.detach())
    write.changes_update()
    return None


PATCH = Patch(
    name="bf16-set-gradient",
    summary="safe_set_full_grad has no effect.",
    affects=(
        Affected(
            (">=0.15.3,<=0.17.5", ">=0.18.5"),
            "BF16_Optimizer",
            lambda run: run.family is Family.BF16,
            [
                points.GET_FULL_GRADIENT.on(read_sum, only=Bf16Adapter),
                points.SET_FULL_GRADIENT.on(write_sum, only=Bf16Adapter),
            ],
        ),
    ),
    precondition="the script calls safe_set_full_grad",
)
