"""With a wider accumulation dtype, what is reduced across the ranks is not the sum that the step uses."""

from __future__ import annotations

from ..compat.bf16 import Bf16Adapter
from ..compat.call import Call, Hooks
from ..compat.seams import Seam
from ..compat.zero12 import Zero12Adapter
from ..facts import Family, Run
from .patch import Patch


def hand_over_the_sum(fetch: Call, optimizer: Zero12Adapter) -> object:
    """DeepSpeed hands over a narrowed copy, and throws it away once it is reduced."""
    if not optimizer.accumulates_aside:
        return fetch.proceed()
    fetch.acted()
    return optimizer.local_sum(fetch.first)


def fold_before_reducing(epilogue: Call, optimizer: Bf16Adapter) -> object:
    epilogue.acted()
    with optimizer.fold_before_reducing():
        return epilogue.proceed()


def reduce_the_sums(allreduce: Call, optimizer: Bf16Adapter) -> object:
    if allreduce.argument("grads") is None and (sums := optimizer.sums_to_reduce()) is not None:
        allreduce.replace("grads", sums)
        allreduce.acted()
    return allreduce.proceed()


def needed(run: Run) -> bool:
    if run.family is Family.BF16:
        return run.on("<=0.13.2", ">=0.18.5,<=0.18.9")
    return run.family is Family.ZERO12 and run.stage == 1 and run.accumulation_precision != run.precision


def hooks_for(run: Run) -> Hooks:
    if run.family is Family.BF16:
        return {Seam.BACKWARD_EPILOGUE: fold_before_reducing, Seam.ALLREDUCE: reduce_the_sums}
    return {Seam.GRADIENT_TO_REDUCE: hand_over_the_sum}


PATCH = Patch(
    name="unreduced-gradients",
    summary="Each rank applies its own gradient, for the whole batch or its last micro-batch.",
    releases=(">=0.12.3,<=0.19.7",),
    trigger="ZeRO-1 with a grad_accum_dtype of its own, and BF16_Optimizer on some releases",
    needed=needed,
    hooks=hooks_for,
)
