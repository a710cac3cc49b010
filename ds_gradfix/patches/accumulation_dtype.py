"""ZeRO-2 adds each micro-batch's gradient to the first one's, which is in half precision whatever the config says."""

from ..compat.hooks import Call, points
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Harm, Role, Run, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def widen_sums(epilogue: Call, adapter: Zero12Adapter) -> object:
    epilogue.changes_update(adapter.widen_running_sums())  # A script can add to a backward that counted as the last.
    result = epilogue.proceed()
    if not adapter.engine.at_boundary:
        epilogue.changes_update(adapter.widen_running_sums())  # The narrow sum is freed before the next backward.
    return result


def _asks_for_fp32(run: Run) -> bool:
    is_zero2 = (run.family, run.stage, run.offload) == (Family.ZERO12, 2, False)
    return is_zero2 and run.accumulation_precision == "fp32" and run.precision != "fp32"


PATCH = Patch(
    name="accumulation-dtype",
    summary="The micro-batches are summed in half precision, although grad_accum_dtype asks for fp32.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.7",),
            "ZeRO-2 without offload, with a grad_accum_dtype of fp32",
            _asks_for_fp32,
            [points.REDUCE_EPILOGUE.on(widen_sums)],
        ),
    ),
    precondition="a step has several backwards",
    provides=(Role.WIDEN_SUM,),
    symptoms=(Symptom.ROUNDED_SUM,),
    harm=Harm.SLIGHT,
    always_affects=(Affected(EVERY_RELEASE, "accumulation", lambda run: run.backwards_in_a_step > 1),),
)
