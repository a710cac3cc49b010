"""This rank's partition of a ZeRO-3 parameter, which exists with or without an engine."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ..utils.lazy import accelerator, dist, torch
from ..utils.overrides import overridden
from ..utils.types import Module, Tensor
from . import parallel
from .engine import Engine

BEFORE_FORWARD = "pre_sub_module_forward_function"  # The object that hooks an engine's modules has this method.


class Partition(NamedTuple):
    values: Tensor | None  # It lacks the padding, and is None where it is on disk, quantized, or laid out by MiCS.
    start: int
    shape: torch.Size  # This is the whole parameter's.
    rank: int  # It counts within the group.
    version: int  # It rises with each write, be it DeepSpeed's after a gather or ours.
    is_on_all_ranks: bool  # A tiny parameter leaves some ranks nothing but padding.

    def cut_from(self, whole: Tensor) -> Tensor:
        assert self.values is not None
        return whole.detach().reshape(-1)[self.start : self.start + len(self.values)]


def partition_of(param: Any) -> Partition:
    part, group = param.ds_tensor, param.ds_process_group
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    size = -(-param.ds_numel // ranks)
    is_plain = part.numel() == size and part.final_location != "nvme" and not hasattr(part, "ds_quant_scale")
    values = part.detach()[: max(0, param.ds_numel - rank * size)] if is_plain else None
    version = 0 if part.is_inference() else part._version
    return Partition(values, rank * size, param.ds_shape, rank, version, (ranks - 1) * size < param.ds_numel)


def can_be_copied(engine: Engine, param: Any) -> bool:
    is_over_replicas = dist.get_world_size(param.ds_process_group) == parallel.data_parallel_size(engine)
    return is_over_replicas and partition_of(param).values is not None


def gathered_copy(engine: Engine, param: Any) -> Tensor:
    """All ranks must call this. It leaves the parameter, and all that DeepSpeed notes of it, as they are."""
    part = param.ds_tensor.detach().to(accelerator().current_device_name())
    return parallel.join_over_replicas(engine, part)[: param.ds_numel].view(param.ds_shape).detach()


def all_seem_gathered() -> AbstractContextManager[None]:
    """TRL asks a weight whether it has to be gathered. Within the block, a plain tensor answers that it has not."""
    status = importlib.import_module("deepspeed.runtime.zero.partition_parameters").ZeroParamStatus
    return overridden(torch.Tensor, "ds_status", status.AVAILABLE)


def is_partitioned(param: Any) -> bool:
    return getattr(param, "ds_tensor", None) is not None and param.ds_numel > 0


def is_released(param: Any) -> bool:
    """Says whether the next gather will replace whatever the parameter holds."""
    return is_partitioned(param) and param.ds_status.name == "NOT_AVAILABLE"


def is_placeholder(param: Any) -> bool:
    return is_released(param) and not param.numel()


def is_left_gathered(param: Any) -> bool:
    """After a forward without a backward, ZeRO-3 keeps weights that it expects to need, and drops them unseen."""
    if not is_partitioned(param) or param.ds_persist or param.ds_active_sub_modules:
        return False
    return param.ds_status.name == "AVAILABLE" and param.numel() == param.ds_numel


def awaits_gather(module: Module) -> bool:
    params: Any = module.parameters(recurse=False)
    return any(is_partitioned(each) and each.ds_status.name != "AVAILABLE" for each in params)


def ranks_of(param: Any) -> list[int]:
    return parallel.ranks_in(param.ds_process_group)


def drop_secondary_copies(model: Any) -> None:
    """Drops hpZ's copies of the weights. Each is made again when its parameter is next released."""
    for param in model.parameters():
        param.ds_secondary_tensor = None


def gathering_block() -> type:
    return importlib.import_module("deepspeed.runtime.zero.partition_parameters").GatheredParameters


def has_modifier_rank(block: Any) -> bool:
    return bool(block.enabled and block.src_rank is not None)


def gathers_nothing(blocks: list[Any]) -> bool:
    return any(not block.enabled for block in blocks)


def is_enabled(init: Any) -> bool:
    return bool(init.enabled)


def model_of(engine: Any) -> Module:
    return engine.module
