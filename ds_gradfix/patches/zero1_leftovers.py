"""With overlap_comm, ZeRO-1 reduces a sum when the last backward reaches its parameter, and so may never reduce it."""

from __future__ import annotations

from ..compat.call import Call
from ..compat.seams import Seam
from ..compat.zero12 import Zero12Adapter
from ..facts import Family
from .patch import Patch


def reduce_leftovers(epilogue: Call, optimizer: Zero12Adapter) -> object:
    for param, group in optimizer.unreduced():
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
