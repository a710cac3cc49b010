"""A load without the optimizer state leaves the old master weights, and the first step puts those back."""

from ..compat.checkpoints import save_load
from ..compat.hooks import points
from ..compat.hooks.calls import Load
from ..compat.optimizers import master_weights
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import HALF_FAMILIES, ZERO_FAMILIES, Family, Harm, Role, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def refresh_master_weights(load: Load, adapter: OptimizerAdapter) -> object:
    """A universal load sets the master weights first, and derives the model's from them."""
    partial = (load.module_only or not load.with_optimizer) and not save_load.is_universal(adapter.engine)
    result = load.proceed()
    if partial and load.found_checkpoint(result) and master_weights.follow_weights(adapter):
        load.acted()
    return result


_HOOKS = [points.LOAD_CHECKPOINT.on(refresh_master_weights)]

PATCH = Patch(
    name="resume-masters",
    summary="After a load without the optimizer state, the first step goes back to the initial weights.",
    affects=(
        Affected(EVERY_RELEASE, "fp16 or bf16 without ZeRO", lambda run: run.family in HALF_FAMILIES, _HOOKS, "half"),
        Affected((">=0.12.3,<0.13.0",), "BF16_Optimizer", lambda run: run.family is Family.BF16, _HOOKS, "bf16"),
        Affected((">=0.12.3,<0.13.0",), "ZeRO", lambda run: run.family in ZERO_FAMILIES, _HOOKS, "zero"),
    ),
    precondition="the run loads with load_optimizer_states=False",
    provides=(Role.LOAD_WEIGHTS,),
    symptoms=(Symptom.RESUME,),
    harm=Harm.RUIN,
)
