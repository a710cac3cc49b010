"""Models collectives as NCCL runs them: on the group's own stream, which first waits for the caller's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from ..replay.case import MICRO_BATCH
from .clocks import Event, Stream
from .device import Device
from .kernels import tensors_in

# ProcessGroup's methods, under the names of every torch. Each writes its first argument, and reads any others.
_METHODS = (
    *("allreduce", "reduce", "broadcast", "allgather", "reduce_scatter", "alltoall"),
    *("_allgather_base", "_reduce_scatter_base", "alltoall_base"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single"),
)
# An element costs as much as backward spends on one weight. At that balance, overlap matters most.
_COST_PER_ELEMENT = 2 * MICRO_BATCH


class Collectives:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._streams: dict[str, Stream] = {}

    def replacements(self) -> dict[str, Callable[..., Any]]:
        """Returns methods for ProcessGroup. Replacing torch.distributed's functions would miss DeepSpeed's copies."""
        present = {name: self._launch for name in _METHODS if hasattr(ProcessGroup, name)}
        models = {**present, "barrier": self._barrier}
        return {name: self._when_watching(name, getattr(ProcessGroup, name), model) for name, model in models.items()}

    def _when_watching(self, name: str, original: Callable[..., Any], model: Callable[..., Any]) -> Callable[..., Any]:
        def method(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            real = functools.partial(original, group, **kwargs)
            if not self._device.watching:
                return real(*args)
            with self._device.watch(False):
                return model(name, group, real, args)

        return method

    def _barrier(self, name: str, group: ProcessGroup, real: Callable[..., Any], args: tuple) -> Any:
        self._device.clocks.synchronize()
        return real(*args)

    def _launch(self, name: str, group: ProcessGroup, real: Callable[..., Any], args: tuple) -> Event:
        """Returns an event in place of the work handle. Its wait() blocks the current stream, and not the host."""
        device, clocks = self._device, self._device.clocks
        if group.group_name not in self._streams:
            self._streams[group.group_name] = Stream(clocks, f"process group {len(self._streams)}", internal=True)
        stream, tensors = self._streams[group.group_name], tensors_in(args)
        stream.wait_stream(clocks.current)
        device.collectives_on_side_streams += clocks.current is not clocks.default
        cost = _COST_PER_ELEMENT * max(tensor.numel() for tensor in tensors)
        device.launch(name, stream, tensors_in(args[1:]), tensors_in(args[0]), cost)
        for tensor in tensors:
            device.record_stream(tensor, stream)
        if device.schedule.delays(stream):
            device.defer(stream, functools.partial(_run_on_copies, real), args, tensors)
        else:
            with torch.no_grad():
                _run_on_copies(real, *args)
        done = Event(clocks)
        done.record(stream)
        return done


def _run_on_copies(real: Callable[..., Any], *args: Any) -> None:
    """gloo's worker thread holds on to its tensors for a while, which would delay the release of the originals."""
    copies = tree_map_only(torch.Tensor, torch.clone, args)
    real(*copies).wait()
    for tensor, copy in zip(tensors_in(args[0]), tensors_in(copies[0])):
        tensor.data.copy_(copy)
