"""How ZeRO-1/2 with offload keeps a parameter's gradient on the CPU between micro-batches."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from ...versions import within
from ..engines import running_release
from .zero12 import Zero12Adapter

DROPS_MIDDLE = ">=0.15.2,<=0.18.9"  # the micro-batches between the first and the last
SUMS_BY_OWN_COUNT = "<=0.18.9"  # so with a count of 1, it sums nothing


class OffloadedSums:
    """A sum is "parked" before the boundary, and "published" to the master's gradient at the boundary."""

    def __init__(self, adapter: Zero12Adapter) -> None:
        self.adapter, self.wrapper = adapter, adapter.wrapper

    @property
    def tracks_parameters_itself(self) -> bool:
        """From 0.20, DeepSpeed knows for each parameter where its sum is."""
        return "_offload_unpublished_param_ids" in vars(self.wrapper)

    def sums_on_device(self, param: Any) -> bool:
        """From 0.19.8 some configs accumulate in a buffer of their own, and only need publishing."""
        compact = getattr(self.wrapper, "_use_compact_grad_partition_buffer", None)
        return compact is not None and bool(compact(self._position(param)[0]))

    def would_miss(self, param: Any, published: bool | None) -> bool:
        """Whether DeepSpeed's own sum would go wrong here. `published` is None for a parameter's first gradient."""
        wrapper, release = self.wrapper, running_release()
        if published is None:
            has_old_sum = self.adapter.key_of(param) in wrapper.accumulated_grads_in_cpu
            return has_old_sum and wrapper.micro_step_id > 0 and wrapper.gradient_accumulation_steps > 1
        if published or (wrapper.gradient_accumulation_steps == 1 and within(release, SUMS_BY_OWN_COUNT)):
            return True
        return not self.adapter.at_boundary and within(release, DROPS_MIDDLE)

    def add_parked(self, param: Any) -> None:
        parked = self.wrapper.accumulated_grads_in_cpu[self.adapter.key_of(param)].view(-1)
        _, source, _, length = self._position(param)
        self._add(param, parked if len(parked) == length else parked.narrow(0, source, length))

    def add_published(self, param: Any) -> None:
        group, _, destination, length = self._position(param)
        self._add(param, self.wrapper.single_partition_of_fp32_groups[group].grad.narrow(0, destination, length))

    def park(self, param: Any) -> None:
        with self.adapter.boundary_set(False), shadowed(self.wrapper, micro_step_id=0):
            self.wrapper.async_accumulate_grad_in_cpu_via_gpu(param)

    def own_accumulation_off(self) -> AbstractContextManager[None]:
        return shadowed(self.wrapper, async_accumulate_grad_in_cpu_via_gpu=lambda *args, **kwargs: None)

    def hand_in_zeros(self, params: list[Any]) -> None:
        """Sends zeros down the path of a reduced gradient, at the boundary."""
        with self.adapter.boundary_set(True), torch.no_grad():
            for param in params:
                param.grad, param.grad_accum = torch.zeros_like(param), None
                self.adapter.gradient_of(param)
                self.wrapper.copy_grads_in_partition(param)
        accelerator().synchronize()  # the copies to the CPU are asynchronous

    def _position(self, param: Any) -> list[int]:
        return self.wrapper.grad_position[self.adapter.key_of(param)]

    def _add(self, param: Any, earlier: Any) -> None:
        _, source, _, length = self._position(param)
        own = self.adapter.gradient_of(param).detach().view(-1).narrow(0, source, length)
        own.add_(earlier.to(own.device, non_blocking=True))
