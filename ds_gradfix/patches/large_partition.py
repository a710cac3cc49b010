"""The fused CUDA kernels hold a tensor's size in 32 bits, and leave a larger tensor as it is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..compat.hooks import points
from ..compat.hooks.calls import InnerStep
from ..compat.optimizers.adapter import OptimizerAdapter
from ..errors import GradfixError
from ..run_info import Harm, Role, Symptom
from ..utils.elementwise import make_first_state, stepping_only, steps_elementwise
from .patch import Affected, Patch

TOO_LARGE = 2**31  # The unit is elements.
PIECE = 2**30


def step_in_pieces(step: InnerStep, adapter: OptimizerAdapter) -> object:
    if all(master.numel() < TOO_LARGE for group in adapter.inner.param_groups for master in group["params"]):
        return step.proceed()
    if not steps_elementwise(adapter.inner):
        raise GradfixError(
            f"{type(adapter.inner).__name__} cannot step a tensor of 2^31 elements or more. The plugin cannot split "
            "the tensor, because the optimizer has step hooks or its own step(). "
            "Use more ranks, ZeRO-3, or torch's AdamW."
        )
    step.acted()
    return step.proceed_within(_cut_up(adapter))


@contextmanager
def _cut_up(adapter: OptimizerAdapter) -> Iterator[None]:
    inner = adapter.inner
    with ExitStack() as stack:
        for group in inner.param_groups:
            for master in [each for each in group["params"] if each.numel() >= TOO_LARGE and each.grad is not None]:
                size = master.numel()
                make_first_state(inner, group, master)
                spans = {(start, min(start + PIECE, size)): 0 for start in range(0, size, PIECE)}
                stack.enter_context(stepping_only(inner, group, master, spans))
        yield


PATCH = Patch(
    name="large-partition",
    summary="The fused optimizer never changes the weights, or its kernel crashes.",
    affects=(
        Affected(
            (">=0.12.3,<=0.18.0",),
            "DeepSpeed's FusedAdam or FusedLion",
            lambda run: run.optimizer in ("fusedadam", "fusedlion"),
            [points.INNER_STEP.on(step_in_pieces)],
        ),
    ),
    precondition="a rank's partition has 2^31 elements or more, as with a 7B model on two GPUs",
    wraps=(Role.PRESERVE_FROZEN,),  # The spans between frozen slices are then cut up too.
    symptoms=(Symptom.UPDATE,),
    on_cpu=False,
    harm=Harm.RUIN,
)
