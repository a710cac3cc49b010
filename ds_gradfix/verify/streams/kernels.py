"""Turns each ATen operator into a kernel on the current stream."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import GradfixError
from .device import Device

_ONLY_METADATA = {"_unsafe_view", "is_same_size", "is_pinned", "set_", "resize_"}
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm"}


class _Operator(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]
    touches_data: bool
    reads: bool
    blocks_host: bool
    repeatable: bool  # It can run once for the shape of its result, and again for the values.


@functools.cache
def _describe(func: OpOverload) -> _Operator:
    schema, tags = func._schema, func.tags
    name = schema.name.partition("::")[2]
    written = frozenset(each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write)
    in_place = name.endswith("_") and written == {"self"}
    return _Operator(
        name,
        tuple(each.name for each in schema.arguments),
        written,
        touches_data=not (func.is_view or torch.Tag.inplace_view in tags or name in _ONLY_METADATA),
        reads=not (name.endswith("_like") or name.startswith("new_")),
        blocks_host=torch.Tag.data_dependent_output in tags or name in ("nonzero", "masked_select"),
        repeatable=(in_place or not written)
        and not {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape} & set(tags),
    )


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


class Kernels(TorchDispatchMode):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._device.watching and func.namespace == "c10d":
            raise GradfixError(f"The stream checker has no model of {func}.")
        if not self._device.watching or func.namespace != "aten" or not _describe(func).touches_data:
            return func(*args, **kwargs)
        return self._launch(func, _describe(func), args, kwargs)

    def _launch(self, func: OpOverload, operator: _Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        device, stream = self._device, self._device.clocks.current
        named = [*zip(operator.arguments, args), *kwargs.items()]
        reads = tensors_in([value for name, value in named if operator.reads and name not in operator.written])
        writes = tensors_in([value for name, value in named if name in operator.written])
        if operator.blocks_host:
            device.read_on_host(operator.name, reads)
            return func(*args, **kwargs)

        if not writes:
            device.schedule.reuse_released(stream)
        late = device.schedule.delays(stream) and operator.repeatable
        if not late:
            device.catch_up(stream.moment)
        result = (args[0] if func._schema.returns else None) if late and writes else func(*args, **kwargs)
        fresh = [] if writes else tensors_in(result)
        if fresh:
            device.memory.allocate(fresh, stream)
        # Even `empty` counts as a write: the block's last owner may still have work queued on this stream.
        device.launch(operator.name, stream, reads, writes + fresh, _cost(operator, reads, fresh))

        unfilled = "empty" in operator.name
        if late or unfilled:
            for tensor in fresh:
                tensor.zero_()  # A reader that comes too early then finds the same values in every run.
        if late and not unfilled:
            device.defer(stream, functools.partial(_run, func), (args, kwargs, fresh), reads + writes + fresh)
        return result


def _run(func: OpOverload, args: tuple, kwargs: dict[str, Any], results: list[torch.Tensor]) -> None:
    for result, value in zip(results, tensors_in(func(*args, **kwargs))):
        result.copy_(value)


def _cost(operator: _Operator, reads: list[torch.Tensor], results: list[torch.Tensor]) -> float:
    """Counts a matrix product's multiply-adds. All else is free, so DeepSpeed's copies do not move the figure."""
    return results[0].numel() * reads[-1].shape[-2] if operator.name in _MATRIX_PRODUCTS and results else 0
