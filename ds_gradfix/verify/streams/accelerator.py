"""Puts the modelled device behind DeepSpeed's CPU accelerator and behind torch, for the length of a block."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from ...fingerprint import sketch
from ...utils.lazy import accelerator
from .clocks import Event
from .collectives import Collectives
from .device import Device
from .kernels import Kernels

_HOST_SYNCS = ("tolist", "numpy", "cpu")  # On a CPU tensor, these call no operator that we could see.


@contextmanager
def modelled(late: Collection[str] = ()) -> Iterator[Device]:
    """Gives the CPU streams and events, of which those in `late` run late. Only `watched` follows the kernels."""
    device = Device(late)
    clocks = device.clocks
    answers: dict[str, Callable[..., Any]] = {
        "is_synchronized_device": lambda: False,
        "Stream": clocks.new_stream,
        "stream": clocks.use,
        "current_stream": lambda device_index=None: clocks.current,
        "default_stream": lambda device_index=None: clocks.default,
        "synchronize": clocks.synchronize,
        "Event": functools.partial(Event, clocks),
    }
    replacements: dict[Any, dict[str, Any]] = {
        type(accelerator()): {name: staticmethod(answer) for name, answer in answers.items()},
        torch.distributed.ProcessGroup: Collectives(device).replacements(),
        sketch: {"_sums_on_host": sketch._sums_on_device},  # The host's way shares one buffer, as it has no streams.
        torch.Tensor: {
            "record_stream": lambda tensor, stream: device.record_stream(tensor, stream),
            **{name: _host_read(device, name) for name in _HOST_SYNCS},
        },
    }
    with ExitStack() as stack:
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        yield device


@contextmanager
def watched(device: Device) -> Iterator[None]:
    """Follows every kernel of the block. The device is idle before and after it."""
    with Kernels(device), device.watch():
        yield
    device.catch_up(device.clocks.end())


def _host_read(device: Device, name: str) -> Callable[..., Any]:
    original = getattr(torch.Tensor, name)

    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device.read_on_host(name, [tensor])
        return original(tensor, *args, **kwargs)

    return read
