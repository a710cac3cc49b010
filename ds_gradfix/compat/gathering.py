"""How ZeRO-3 gathers weights. It also does so where no engine trains: under zero.Init, and for a reference model."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..utils.lazy import accelerator, torch
from ..utils.shadow import shadowed
from ..utils.types import Dtype, Module, Tensor

_IN_FLIGHT = "_PartitionedParameterCoordinator__inflight_param_registry"


def save_aliases(saved_tensors_hooks: Any) -> None:
    """Makes these hooks save an alias of each weight that ZeRO-3 holds, which keeps its data when that is released."""
    pack = saved_tensors_hooks.pack_hook

    def pack_alias(tensor: Tensor) -> object:
        return pack(tensor.detach() if hasattr(tensor, "ds_id") else tensor)

    saved_tensors_hooks.pack_hook = torch.compiler.disable(pack_alias)


def partition_dtype(param: Any) -> Dtype:
    return param.ds_tensor.dtype


def weights_of(module: Any) -> list[Tensor]:
    """Lists the weights that ZeRO-3 gathers for this module."""
    external = (param for _, param in module.ds_external_parameters())
    return [*module.parameters(recurse=is_leaf(module)), *external]


def is_partitioned(param: Tensor) -> bool:
    return hasattr(param, "ds_tensor")


def is_gathered(param: Any) -> bool:
    return not is_partitioned(param) or param.ds_status.name == "AVAILABLE"


def is_yet_to_arrive(coordinator: Any, param: Tensor) -> bool:
    """A prefetched weight counts until its module comes for it, even if the rest of its bucket has been waited for."""
    return not is_gathered(param) or param in getattr(coordinator, _IN_FLIGHT)


def uses_hpz(param: Any) -> bool:
    return param.ds_zero_param_process_group is not None


def has_hpz_copy(param: Tensor) -> bool:
    return getattr(param, "ds_secondary_tensor", None) is not None


def gathers_in_order(init: Any) -> bool:
    """A device's stream ends its collectives in order. gloo and oneCCL run several at once, on threads."""
    return accelerator().device_name() != "cpu" and torch.distributed.get_backend(init.ds_process_group) != "gloo"


class _Gathers:
    """Stands for the handles of all the gathers that it has started."""

    def __init__(self) -> None:
        self._handles: list[Any] = []

    def start(self, gather: Callable[..., Any], *args: Any, **kwargs: Any) -> "_Gathers | None":
        if (handle := gather(*args, **kwargs)) is None:
            return None
        self._handles.append(handle)
        return self

    def wait(self) -> None:
        while self._handles:
            self._handles.pop().wait()


def waiting_for_all_gathers() -> AbstractContextManager[None]:
    """Within the block, a wait for one gather is a wait for all, as on a device's stream. They still overlap."""
    comm, names = importlib.import_module("deepspeed.comm"), ("all_gather", "all_gather_into_tensor")
    start = _Gathers().start
    return shadowed(comm, **{name: functools.partial(start, getattr(comm, name)) for name in names})


def finish_prefetches(coordinator: Any) -> bool:
    """Waits for the weights that no module has come for, and partitions them again. Returns whether there were any."""
    in_flight = getattr(coordinator, _IN_FLIGHT)
    params = list(in_flight)
    for param in params:
        in_flight.pop(param).wait()
    for param in params:
        if not param.ds_active_sub_modules:
            param.partition()
    return bool(params)


def is_prefetched_for_other_mode(offload: Any, module: Module) -> bool:
    """Before 0.15.4, modules in training and in evaluation mode have a coordinator each."""
    own, other = (offload.get_param_coordinator(mode) for mode in (module.training, not module.training))
    if own is other:
        return False
    if any(param.ds_status.name == "NOT_AVAILABLE" for param in getattr(own, _IN_FLIGHT)):
        return True  # The other has used and released what this one prefetched, which it cannot gather again.
    if not (in_flight := getattr(other, _IN_FLIGHT)):
        return False
    params: Any = importlib.import_module(type(own).__module__).iter_params(module, recurse=is_leaf(module))
    return any(
        param in in_flight and param not in getattr(own, _IN_FLIGHT) and param.ds_status.name == "INFLIGHT"
        for param in params
    )


def join_coordinators(offload: Any) -> bool:
    """Gives both modes the training's coordinator. Returns whether they had one each."""
    kept, dropped = (offload.get_param_coordinator(training) for training in (True, False))
    if kept is dropped:
        return False
    in_flight, taken_over = getattr(kept, _IN_FLIGHT), getattr(dropped, _IN_FLIGHT)
    while taken_over:
        param, handle = taken_over.popitem()
        if param.ds_status.name == "INFLIGHT" and param not in in_flight:  # Waiting for one ends its whole bucket.
            in_flight[param] = handle
    setattr(dropped, _IN_FLIGHT, in_flight)  # It may be in the middle of a fetch.
    offload.param_coordinators[False] = kept
    return True


def is_leaf(module: Module) -> bool:
    """Says whether ZeRO-3 gathers the weights of all its submodules at once."""
    return bool(vars(module).get("_z3_leaf"))
