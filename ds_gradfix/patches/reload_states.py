"""reload_states() cuts the flat buffer up in the model's order, although it was filled in that of the groups."""

from ..compat.hooks import Call, points
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Harm, Symptom
from .patch import Affected, Patch


def cut_in_order_of_groups(reload: Call, adapter: Zero3Adapter) -> object:
    reload.acted(list(map(id, adapter.parameters())) != list(map(id, adapter.engine.model.parameters())))
    with adapter.model_in_order_of_buffer():
        return reload.proceed()


PATCH = Patch(
    name="reload-states",
    summary="After offload_states() and reload_states(), parameters hold each other's weights.",
    affects=(
        Affected(
            (">=0.15.2,<=0.16.4",),
            "ZeRO-3 without offload",
            lambda run: run.family is Family.ZERO3 and not run.offload,
            [points.RELOAD_STATES.on(cut_in_order_of_groups)],
            exact=True,
        ),
    ),
    precondition="the script calls offload_states(), with several groups or with frozen parameters",
    symptoms=(Symptom.UPDATE,),
    harm=Harm.RUIN,
)
