"""With a wider accumulation dtype, what is reduced across the ranks is not the sum that the step uses."""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Allreduce, OfParameter
from ..compat.optimizers.bf16 import Bf16Adapter
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Role, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def hand_over_the_sum(fetch: OfParameter, adapter: Zero12Adapter) -> object:
    """DeepSpeed hands over a narrowed copy, and throws it away once it is reduced."""
    if not adapter.accumulates_aside:
        return fetch.proceed()
    fetch.acted(adapter.has_replicas)
    return adapter.local_sum(fetch.param)


def fold_before_reducing(epilogue: Call, adapter: Bf16Adapter) -> object:
    epilogue.acted(adapter.has_replicas)
    with adapter.fold_before_reducing():
        return epilogue.proceed()


def reduce_the_sums(allreduce: Allreduce, adapter: Bf16Adapter) -> object:
    if allreduce.gradients is None and (sums := adapter.sums_to_reduce()) is not None:
        allreduce.gradients = sums
        allreduce.acted(adapter.has_replicas)
    return allreduce.proceed()


PATCH = Patch(
    name="unreduced-gradients",
    summary="The gradient of the whole batch, or of its last micro-batch, is not averaged across the ranks.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.7",),
            "ZeRO-1 with a grad_accum_dtype of its own",
            lambda run: run.family is Family.ZERO12 and run.stage == 1 and run.accumulation_precision != run.precision,
            [points.GRADIENT_TO_REDUCE.on(hand_over_the_sum)],
            name="zero1",
        ),
        Affected(
            (">=0.12.3,<=0.13.2", ">=0.18.5,<=0.18.9"),
            "BF16_Optimizer",
            lambda run: run.family is Family.BF16,
            [
                points.BACKWARD_EPILOGUE.on(fold_before_reducing, only=Bf16Adapter),
                points.ALLREDUCE.on(reduce_the_sums, only=Bf16Adapter),
            ],
            name="bf16",
        ),
    ),
    always_affects=(
        Affected(EVERY_RELEASE, "sums that are folded late", lambda run: not run.setting("bf16.immediate_grad_update")),
    ),
    provides=(Role.EQUAL_NORMS,),
    symptoms=(Symptom.REDUCTION, Symptom.MICRO_BATCHES, Symptom.OTHER),
)
