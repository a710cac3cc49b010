"""With overlap_comm, ZeRO-1 reduces a sum when the last backward reaches its parameter, and so may never reduce it."""

from ..compat import parallel
from ..compat.hooks import Call, points
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Role, Symptom
from .patch import Affected, Patch


def reduce_leftovers(epilogue: Call, adapter: Zero12Adapter) -> object:
    engine = adapter.engine
    # A pipeline overrules overlap_comm.
    if engine.may_accumulate and not engine.is_pipeline and (unreduced := adapter.unreduced()):
        # Perhaps only some ranks have used the layer, and all must fill their buckets alike.
        held = {param for param, _ in unreduced if adapter.holds_sum(param)}
        params = adapter.parameters()
        anywhere = dict(zip(params, parallel.max_over_replicas(engine, [param in held for param in params])))
        for param, group in unreduced:
            if anywhere[param]:
                adapter.queue_for_reduction(param, group)
                epilogue.acted()
    return epilogue.proceed()


PATCH = Patch(
    name="zero1-leftovers",
    summary="A parameter that misses the last micro-batch is updated with one rank's own gradient.",
    affects=(
        Affected(
            (">=0.13.0",),
            "ZeRO-1 with overlap_comm",
            lambda run: run.family is Family.ZERO12 and run.stage == 1 and run.overlap_comm,
            [points.REDUCE_EPILOGUE.on(reduce_leftovers)],
        ),
    ),
    precondition="a parameter is used in a step, but not in its last micro-batch",
    wraps=(Role.ACCUMULATE,),
    symptoms=(Symptom.MICRO_BATCHES, Symptom.MISSING, Symptom.OTHER, Symptom.REDUCTION),
)
