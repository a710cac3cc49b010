"""Makes DeepSpeed add up the ranks' gradients in fp32, from any step on.

Its own setting is built into its buffers, and copies a whole bucket, for which a running job may have no memory. So we
wrap its collectives while it reduces, and widen one chunk at a time.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..settings import Settings
from ..utils.lazy import torch
from ..utils.shadow import shadowed
from ..utils.types import Tensor
from .engine import Engine
from .hooks import Call, points
from .optimizers.adapter import OptimizerAdapter

NAME = "fp32-reduction"
_CHUNK = 2**23


def why_not(engine: Engine, settings: Settings) -> str:
    if engine.config.get("communication_data_type"):
        return "the config names a communication_data_type"
    if NAME in settings.disable:
        return f"{NAME} is disabled"
    return "observe is on" if settings.observe else ""


def _is_narrow(tensor: Tensor, options: dict[str, Any]) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16) and tensor.is_contiguous() and not options.get("async_op")


def _in_place(collective: Callable[..., object]) -> Callable[..., object]:
    def widened(tensor: Tensor, *args: object, **options: Any) -> object:
        if not _is_narrow(tensor, options):
            return collective(tensor, *args, **options)
        for chunk in tensor.detach().view(-1).split(_CHUNK):
            collective(wide := chunk.float(), *args, **options)
            chunk.copy_(wide)
        return None

    return widened


def _scattering(collective: Callable[..., object]) -> Callable[..., object]:
    def widened(output: Tensor, tensor: Tensor, *args: object, **options: Any) -> object:
        if not (_is_narrow(tensor, options) and output.numel()):
            return collective(output, tensor, *args, **options)
        by_rank = tensor.detach().view(-1, output.numel())
        columns = max(1, _CHUNK // len(by_rank))
        for own, chunk in zip(output.detach().view(-1).split(columns), by_rank.split(columns, 1)):
            collective(wide := own.float(), chunk.float().contiguous().view(-1), *args, **options)
            own.copy_(wide)
        return None

    return widened


def _reduce_in_fp32(reduce: Call, adapter: OptimizerAdapter) -> object:
    comm = sys.modules["deepspeed.comm"]
    in_place = {name: _in_place(getattr(comm, name)) for name in ("all_reduce", "reduce")}
    with shadowed(comm, reduce_scatter_fn=_scattering(comm.reduce_scatter_fn), **in_place):
        return reduce.proceed()


HOOKS = [
    points.ALLREDUCE.on(_reduce_in_fp32),
    points.REDUCE_BUCKET.on(_reduce_in_fp32),
    points.ZERO3_REDUCE_BUCKET.on(_reduce_in_fp32),
]
