"""Finds ZeRO-3's placeholders in what a script saves, and gathers the weights that they stand for."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ...utils import rendezvous
from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from ...utils.types import Module, Tensor

GATHER_KEY = "stage3_gather_16bit_weights_on_model_save"
_SPELLINGS = (GATHER_KEY, "gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save")
GATHER_SETTINGS = tuple(f"zero_optimization.{key}" for key in _SPELLINGS)
LARGEST_GATHER = 16 * 2**30  # The config has not asked for our gathers, so they must not exhaust the first host.
_DEPTH = 5  # This many levels of containers are searched.

Weights = dict[Tensor, Tensor]  # It maps a parameter to its whole value.


def is_partitioned(param: Tensor) -> bool:
    return getattr(param, "ds_numel", 0) > 0


def is_zero3(engine: Any) -> bool:
    return hasattr(type(engine), "save_16bit_model") and bool(engine.zero_optimization_partition_weights())


def trained_among(params: Iterable[Tensor]) -> set[Tensor]:
    """A script may also freeze a weight by leaving it out of the optimizer."""
    owners = {param: getattr(param, "_z3_optimizer", None) for param in params if param.requires_grad}
    stepped = {param for each in set(owners.values()) if each for group in each.fp16_groups for param in group}
    return {param for param, owner in owners.items() if owner is None or param in stepped}


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensors_in(content: object, key: object = "", depth: int = _DEPTH) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor with its key. It skips DeepSpeed's checkpoints, which keep the weights elsewhere."""
    if isinstance(content, torch.Tensor):
        yield str(key), content
    elif isinstance(content, dict) and depth:
        is_model_file = "ds_version" in content and "param_shapes" in content  # A conversion saves that again.
        if not (is_model_file or any(isinstance(it, dict) and "fp32_flat_groups" in it for it in content.values())):
            for name, value in content.items():
                yield from tensors_in(value, name, depth - 1)
    elif isinstance(content, (list, tuple)) and depth and content and not isinstance(content[0], (int, float, str)):
        for index, value in enumerate(content):
            yield from tensors_in(value, f"{key}[{index}]", depth - 1)


def find_placeholders(content: object, models: Iterable[Module]) -> dict[str, Tensor]:
    """Returns the parameter behind each key. A placeholder shares its storage, and a copy of one has its full name."""
    plain = (torch.Tensor, torch.nn.Parameter)
    empty = [(key, each) for key, each in tensors_in(content) if each.dim() == 1 and not each.numel()]
    named = (pair for model in models for pair in model.named_parameters(remove_duplicate=False)) if empty else ()
    by_name = {name.removeprefix("module."): param for name, param in named if is_partitioned(param)}
    by_storage = {_storage(param): param for param in by_name.values()}
    found: dict[str, Tensor] = {}
    for key, tensor in empty:
        param = by_storage.get(_storage(tensor)) if type(tensor) in plain and not tensor.is_sparse else None
        param = by_name.get(key.removeprefix("module.")) if param is None else param
        if param is not None:
            found[key] = param
    return found


def _has_plain_partitions(param: Any) -> bool:
    """In a smaller group than that of all ranks, the partitions may add up to only a part of the weight."""
    part = param.ds_tensor
    is_plain = getattr(part, "final_location", None) != "nvme" and not hasattr(part, "ds_quant_scale")
    return is_plain and torch.distributed.get_world_size(param.ds_process_group) == torch.distributed.get_world_size()


def _fits_on_first_rank(params: Iterable[Any]) -> bool:
    import psutil  # DeepSpeed requires it.

    size = sum(param.ds_numel * param.element_size() for param in params)
    return size <= min(LARGEST_GATHER, psutil.virtual_memory().available // 2)


@contextmanager
def all_ranks_export(params: Iterable[Any], request: str, surely_here: bool = False) -> Iterator[bool]:
    """Says whether all ranks are here to gather these parameters, and there is room. They then leave together."""
    params, ranks = list(dict.fromkeys(params)), torch.distributed.get_world_size()
    can_gather = all(map(_has_plain_partitions, params)) and (
        torch.distributed.get_rank() > 0 or _fits_on_first_rank(params)
    )
    if surely_here:  # A slow rank must not be taken for one that stays away.
        torch.distributed.barrier()
    with rendezvous.join_round(ranks, request) as all_have:
        agreed = all_have(f"{request} {can_gather} {[param.ds_id for param in params]}") and can_gather
    try:
        yield agreed
    finally:
        if agreed:
            torch.distributed.barrier()


def gather(params: Iterable[Any], keep: bool) -> Weights:
    """All ranks must call it. It only reads the partitions, so it disturbs no prefetch and no gather of the script."""
    weights = {}
    for param in dict.fromkeys(params):
        own = param.ds_tensor.detach().to(accelerator().current_device_name())
        parts = own.new_empty(torch.distributed.get_world_size(), own.numel())
        torch.distributed.all_gather(list(parts), own, group=param.ds_process_group)
        if keep:
            weights[param] = parts.flatten()[: param.ds_numel].view(param.ds_shape).to("cpu", param.dtype, copy=True)
    return weights


def gathering_on_save(engine: Any) -> AbstractContextManager[None]:
    """Turns the config's key on. DeepSpeed's own gather would raise or drop prefetches, so ours takes its place."""

    def consolidate(exclude_frozen_parameters: bool = False) -> dict[str, Tensor] | None:
        model, is_first = engine.module, torch.distributed.get_rank() == 0
        params = model.named_parameters(remove_duplicate=False)
        named = {name: param for name, param in params if param.requires_grad or not exclude_frozen_parameters}
        weights = gather(filter(is_partitioned, named.values()), keep=is_first)
        saved_keys = model.state_dict().keys()
        named.update(pair for pair in model.named_buffers(remove_duplicate=False) if pair[0] in saved_keys)
        return {name: weights.get(each, each).detach().cpu() for name, each in named.items()} if is_first else None

    return shadowed(
        engine, zero_gather_16bit_weights_on_model_save=lambda: True, _zero3_consolidated_16bit_state_dict=consolidate
    )


def steps_of(engine: Any) -> int:
    return int(engine.global_steps)


class GatheredWeight:
    """Refers to a weight that DeepSpeed has gathered for the script, and does not keep it alive."""

    def __init__(self, param: Tensor, weight: Tensor) -> None:
        self._placeholder, self._weight = param.detach(), weakref.ref(weight)

    def if_current(self, param: Any) -> Tensor | None:
        """Any later use of the parameter leaves a new placeholder, and a load or an edit shows in the first slice."""
        weight = self._weight()
        if weight is None or _storage(self._placeholder) != _storage(param) or weight.shape != param.ds_shape:
            return None
        own = param.ds_tensor.cpu()
        return weight if own.dtype == weight.dtype and own.equal(weight.flatten()[: own.numel()]) else None


def note_gathered(engine: Any, state_dict: Mapping[str, Tensor]) -> dict[int, GatheredWeight]:
    """The keys are the ids of the parameters."""
    params = ((name, param) for name, param in engine.module.named_parameters() if not param.numel())
    return {id(param): GatheredWeight(param, state_dict[name]) for name, param in params if name in state_dict}
