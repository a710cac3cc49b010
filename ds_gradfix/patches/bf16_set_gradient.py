"""safe_set_full_grad writes to the bf16 `.grad`, while BF16_Optimizer steps on its own fp32 sum."""

from ..compat.hooks import points
from ..compat.hooks.loop_calls import FullGradient, NewFullGradient
from ..compat.optimizers.bf16 import Bf16Adapter
from ..run_info import Family
from ..step import Step
from ..utils.tensors import checksum
from ..utils.types import Tensor
from .patch import Affected, Patch

_TOO_EARLY = (
    "The script changes a gradient with safe_set_full_grad before it is reduced, which BF16_Optimizer ignores. "
    "Set it after the last backward of a step, with managed_gradient_accumulation on."
)


class _Read(dict[int, tuple[tuple[Step, int], Tensor]]):
    """By the parameter's id, this says after which backward the script has last read it, and has that checksum."""


def read_sum(get: FullGradient, adapter: Bf16Adapter) -> object:
    """What the script sets is mostly computed from what it gets, so that must be the reduced gradient too."""
    result, total = get.proceed(), adapter.sum_of(get.param) if adapter.step.backwards else None
    if total is None or result is None:
        return result
    if adapter.engine.at_boundary:
        result = total.view_as(result).to(result.dtype, copy=True)
    get.memory(_Read)[id(get.param)] = (adapter.step, adapter.step.backwards), checksum(result.float())
    return result


def write_sum(write: NewFullGradient, adapter: Bf16Adapter) -> object:
    param, value, engine = write.param, write.value.detach(), adapter.engine
    total = adapter.sum_of(param) if adapter.step.backwards else None
    if total is None:
        return write.proceed()
    moment, read = write.memory(_Read).pop(id(param), (None, None))
    if moment != (adapter.step, adapter.step.backwards):
        read = None if param.grad is None else checksum(param.grad.float())  # The script may use an alias to read.
    if read is not None and read == checksum(value.float().to(total.device)):
        return None  # Writing back what was read would round the sum, or replace it with one rank's.
    if not engine.at_boundary:
        engine.stop(PATCH.name, _TOO_EARLY, write.settings)
        engine.raise_if_stopped()
    adapter.step.note_gradient_write()
    total.view_as(param).copy_(value)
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
