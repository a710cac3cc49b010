"""The router converts its own weight to fp32 in every forward, which cuts it off from ZeRO's reduction hook."""

from ..compat.experts import router_widening_a_copy
from ..compat.hooks import points
from ..compat.hooks.calls import Route
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Symptom
from .patch import Affected, Patch


def widen_a_copy(route: Route, adapter: OptimizerAdapter) -> object:
    route.acted()
    with router_widening_a_copy(route.router):
        return route.proceed()


PATCH = Patch(
    name="moe-gate",
    summary="The MoE router's gradient is not reduced across the ranks.",
    affects=(
        Affected(
            (">=0.12.3,<=0.13.5",),
            "a mixture of experts in fp16 or bf16",
            lambda run: run.moe and run.precision != "fp32",
            [points.ROUTE.on(widen_a_copy)],
        ),
    ),
    symptoms=(Symptom.REDUCTION, Symptom.OTHER),
)
