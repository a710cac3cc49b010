"""initialize() takes a dummy optimizer step, which decays the weights and puts Adam's count one ahead."""

from collections.abc import Callable

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import HALF_FAMILIES, ZERO_FAMILIES, Family, Harm, Symptom
from ..utils.elementwise import moves_without_gradient
from ..utils.shadow import shadowed
from ..utils.types import Optimizer
from .patch import EVERY_RELEASE, Affected, Patch


def allocate_only(inner: Optimizer, step: Callable[[], object]) -> None:
    """Lets the step create its state, then leaves no other trace of it."""
    saved = [{key: group[key] for key in group.keys() & {"lr", "weight_decay"}} for group in inner.param_groups]
    for group, values in zip(inner.param_groups, saved):
        group.update(dict.fromkeys(values, 0.0))
    try:
        step()
    finally:
        for group, values in zip(inner.param_groups, saved):
            group.update(values)
    for counters in (*inner.state.values(), *inner.param_groups):
        if "step" in counters:
            counters["step"] *= 0


def neutralise_dummy_step(initialize: Call, adapter: OptimizerAdapter) -> object:
    inner, real_step = adapter.inner, adapter.inner.step

    def dummy_step() -> None:
        initialize.acted(moves_without_gradient(inner, momentum_counts=False))
        # The partitioned wrappers link to the state straight away. The others can wait for the first real step.
        if adapter.partitioned:
            allocate_only(inner, real_step)

    with shadowed(inner, step=dummy_step):
        return initialize.proceed()


# The 1-bit optimizers are left out below, because their dummy step sets up their communication.
_HOOKS = [points.INIT_STATES.on(neutralise_dummy_step)]

PATCH = Patch(
    name="init-step",
    summary="A dummy step in initialize() decays the weights and puts the optimizer's step count one ahead.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "fp16 or bf16 without ZeRO",
            lambda run: run.family in HALF_FAMILIES and not run.kind.compresses,
            _HOOKS,
            name="fp16 wrappers",
        ),
        Affected(
            (">=0.12.3,<=0.13.1",),
            "ZeRO or BF16_Optimizer",
            lambda run: run.family in (*ZERO_FAMILIES, Family.BF16) and not run.kind.compresses,
            _HOOKS,
            name="partitioned",
        ),
    ),
    precondition="the optimizer has weight decay or counts its steps, as Adam does",
    symptoms=(Symptom.EARLY_STEP,),
    harm=Harm.SLIGHT,
)
