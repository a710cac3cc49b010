"""With offload, ZeRO stores each gradient's norm during the backward. A gradient that the script sets comes later."""

from ..compat.hooks import Call, points
from ..compat.optimizers import master_weights
from ..compat.optimizers.zero import ZeroAdapter
from ..run_info import ZERO_FAMILIES, Role, Symptom
from .patch import Affected, Patch


def store_norms_anew(step: Call, adapter: ZeroAdapter) -> object:
    """A stored norm also marks the gradient as one of this step."""
    changed = master_weights.set_by_script(adapter, gradients=True, forget=True)
    step.changes_update(adapter.store_offloaded_norms(changed))
    return step.proceed()


PATCH = Patch(
    name="local-gradient-norm",
    summary="With offload, clipping uses the gradient norm from before the script has set a gradient.",
    affects=(
        Affected(
            (">=0.15.3",),
            "ZeRO with optimizer offload",
            lambda run: run.family in ZERO_FAMILIES and run.offload,
            [points.OPTIMIZER_STEP.on(store_norms_anew, only=ZeroAdapter)],
        ),
    ),
    precondition="the script calls safe_set_full_grad or safe_set_local_grad",
    wraps=(Role.CLEAR_STALE, Role.SKIP),
    symptoms=(Symptom.NORM,),
)
