"""ZeRO-3 prefetches the weights that the last forward used, and raises if no module then comes for them."""

from ..compat import gathering
from ..compat.hooks import Call, process
from ..run_info import Family, Harm
from .patch import Affected, Patch


def finish_first(reset: Call, coordinator: object) -> object:
    reset.acted(gathering.finish_prefetches(coordinator))
    return reset.proceed()


PATCH = Patch(
    name="inflight-params",
    summary='A forward raises "still have inflight params".',
    affects=(Affected((">=0.12.3,<=0.15.2",), "ZeRO-3", lambda run: run.family is Family.ZERO3, exact=True),),
    precondition="some forwards skip a layer",
    process_hooks=(process.RESET_PREFETCH.on(finish_first),),
    harm=Harm.CRASH,
)
