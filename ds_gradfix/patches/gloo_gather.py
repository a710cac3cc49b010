"""ZeRO-3's blocking gather waits only for its last request. On gloo, an earlier one may still be under way."""

from ..compat import gathering
from ..compat.hooks import Call, process
from ..run_info import Family
from .patch import Affected, Patch


def wait_for_all(gather: Call, init: object) -> object:
    if gathering.gathers_in_order(init):
        return gather.proceed()
    return gather.proceed_within(gathering.waiting_for_all_gathers())


PATCH = Patch(
    name="gloo-gather",
    summary="Now and then, weights are read before their gather has ended.",
    affects=(Affected((">=0.12.3,<=0.19.7",), "ZeRO-3", lambda run: run.family is Family.ZERO3),),
    precondition="the ranks run on CPUs, or talk over gloo",
    precaution=True,
    process_hooks=(process.BLOCKING_GATHER.on(wait_for_all),),
)
