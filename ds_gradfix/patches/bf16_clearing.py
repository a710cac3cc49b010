"""BF16_Optimizer clears its bf16 gradients before they have joined the fp32 sum, or adds them to it twice."""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import OfParameter
from ..compat.optimizers.bf16 import Bf16Adapter
from ..run_info import Family, Symptom
from ..utils import graph
from .patch import Affected, Patch


class _LastBackward:
    number = -1


def clear_once(backward: Call, adapter: Bf16Adapter) -> object:
    """DeepSpeed clears them each time that a backward reaches the output of a forward."""
    with adapter.cleared_only_now():
        return backward.proceed()


def begin_bare_backward_once(begin: Call, adapter: Bf16Adapter) -> object:
    """Newer releases also take a second beginning for a nested backward, and then never add up the gradients."""
    last, number = begin.memory(_LastBackward), graph.current_backward()
    has_begun = number >= 0 and number == last.number
    last.number = number
    return None if has_begun and not adapter.engine.is_in_backward else begin.proceed()


def clear_after_adding(add: OfParameter, adapter: Bf16Adapter) -> object:
    """With immediate_grad_update, reentrant checkpointing can bring a parameter here twice in one backward."""
    result = add.proceed()
    adapter.clear_gradient(add.param)
    return result


PATCH = Patch(
    name="bf16-clearing",
    summary="With several forwards for one loss, a layer loses its gradient or gets a part of it twice.",
    precaution=True,
    affects=(
        Affected(
            (">=0.13.3,<=0.14.0", ">=0.15.2,<=0.17.5", ">=0.18.5"),
            "BF16_Optimizer",
            lambda run: run.family is Family.BF16,
            [
                points.BACKWARD.on(clear_once, only=Bf16Adapter),
                points.BACKWARD_PROLOGUE.on(begin_bare_backward_once, only=Bf16Adapter),
                points.ADD_TO_FP32_SUM.on(clear_after_adding),
            ],
        ),
    ),
    precondition="several forwards feed one loss, or checkpointed blocks share a weight",
    symptoms=(Symptom.MICRO_BATCHES, Symptom.OTHER, Symptom.MISSING),
)
