"""safe_set_full_grad writes to the bf16 `.grad`, while BF16_Optimizer steps on its own fp32 sum."""

from __future__ import annotations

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


class _Seen:
    """Holds, since the latest backward and by the parameter's id, the checksums of values that stand for its sum."""

    moment: tuple[Step, int] | None = None

    def of(self, param: Tensor, adapter: Bf16Adapter) -> list[Tensor]:
        if self.moment != (moment := (adapter.step, adapter.step.backwards)):
            self.moment, self._sums = moment, dict[int, list[Tensor]]()
        if id(param) not in self._sums:
            # The script may take `.grad` for the gradient. One of zeros would hide a write that is meant.
            left = param.grad
            self._sums[id(param)] = [checksum(left.float())] if left is not None and left.any() else []
        return self._sums[id(param)]


def read_sum(get: FullGradient, adapter: Bf16Adapter) -> object:
    """What the script sets is mostly computed from what it gets, so that must be the reduced gradient too."""
    result, total = get.proceed(), adapter.sum_of(get.param) if adapter.step.backwards else None
    if total is None or result is None:
        return result
    if adapter.engine.at_boundary:
        result = total.view_as(result).to(result.dtype, copy=True)
    get.memory(_Seen).of(get.param, adapter).append(checksum(result.float()))
    return result


def write_sum(write: NewFullGradient, adapter: Bf16Adapter) -> object:
    param, value, engine = write.param, write.value.detach(), adapter.engine
    total = adapter.sum_of(param) if adapter.step.backwards else None
    if total is None:
        return write.proceed()
    seen = write.memory(_Seen).of(param, adapter)
    if checksum(value.to(total)) in seen:
        return None  # Writing back what was read would round the sum, or replace it with one rank's.
    if not engine.at_boundary:
        engine.stop(PATCH.name, _TOO_EARLY, write.settings)
        engine.raise_if_stopped()
    adapter.step.note_gradient_write()
    total.view_as(param).copy_(value)
    seen.clear()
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
