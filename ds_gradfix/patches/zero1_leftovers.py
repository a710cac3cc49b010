"""With overlap_comm, ZeRO-1 reduces a sum when the last backward reaches its parameter, and so may never reduce it."""

from __future__ import annotations

from ..compat import parallel
from ..compat.call import Call
from ..compat.engines import may_accumulate
from ..compat.seams import Seam
from ..compat.zero12 import Zero12Adapter
from ..facts import Family
from .patch import Patch


def reduce_leftovers(epilogue: Call, optimizer: Zero12Adapter) -> object:
    engine = optimizer.engine
    # A pipeline overrules overlap_comm.
    if may_accumulate(engine) and not engine.pipeline_parallelism and (unreduced := optimizer.unreduced()):
        # Perhaps only some ranks have used the layer, and all must fill their buckets alike.
        held = {param for param, _ in unreduced if optimizer.holds_sum(param)}
        params = optimizer.parameters()
        anywhere = dict(zip(params, parallel.max_over_replicas(engine, [param in held for param in params])))
        for param, group in unreduced:
            if anywhere[param]:
                optimizer.queue_for_reduction(param, group)
                epilogue.acted()
    return epilogue.proceed()


PATCH = Patch(
    name="zero1-leftovers",
    summary="A parameter that misses the last micro-batch is updated with one rank's own gradient.",
    releases=(">=0.13.0",),
    trigger="ZeRO-1 with overlap_comm",
    needed=lambda run: run.family is Family.ZERO12 and run.stage == 1 and run.overlap_comm,
    hooks={Seam.REDUCE_EPILOGUE: reduce_leftovers},
    occasion="a parameter is used in a step, but not in its last micro-batch",
)
