"""How ZeRO-1/2 with offload keeps a parameter's gradient on the CPU between micro-batches."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from ...utils.types import Tensor
from ...versions import within
from ..adapters import running_release
from .zero12 import Zero12Adapter

DROPS_MIDDLE = ">=0.15.2,<=0.18.9"  # These drop the micro-batches between the first and the last.
SUMS_BY_OWN_COUNT = "<=0.18.9"  # These sum nothing if the config's accumulation count is 1.


class OffloadedSums:
    """Gives access to each parameter's running sum of gradients.

    Before a step's last micro-batch, a sum is "parked" in a buffer on the CPU. In the last one, it is "published" to
    the gradient of the master weights.
    """

    def __init__(self, adapter: Zero12Adapter) -> None:
        self.adapter, self.wrapper = adapter, adapter.wrapper

    def sums_on_device(self, param: Tensor) -> bool:
        """From 0.19.8 some configs accumulate in a buffer of their own, and only need publishing."""
        compact = getattr(self.wrapper, "_use_compact_grad_partition_buffer", None)
        return compact is not None and bool(compact(self._position(param)[0]))

    def would_miss(self, param: Tensor, published: bool | None) -> bool:
        """Says whether DeepSpeed's sum would go wrong here. `published` is None for a parameter's first gradient."""
        wrapper, release = self.wrapper, running_release()
        if published is None:
            has_old_sum = self.adapter.key_of(param) in wrapper.accumulated_grads_in_cpu
            return has_old_sum and wrapper.micro_step_id > 0 and wrapper.gradient_accumulation_steps > 1
        if published or (wrapper.gradient_accumulation_steps == 1 and within(release, SUMS_BY_OWN_COUNT)):
            return True
        return not self.adapter.at_boundary and within(release, DROPS_MIDDLE)

    def add_parked(self, param: Tensor) -> None:
        parked = self.wrapper.accumulated_grads_in_cpu[self.adapter.key_of(param)].view(-1)
        _, source, _, length = self._position(param)
        self._add(param, parked if len(parked) == length else parked.narrow(0, source, length))

    def add_published(self, param: Tensor) -> None:
        group, _, destination, length = self._position(param)
        self._add(param, self.wrapper.single_partition_of_fp32_groups[group].grad.narrow(0, destination, length))

    def park(self, param: Tensor) -> None:
        with self.adapter.boundary_set(False), shadowed(self.wrapper, micro_step_id=0):
            self.wrapper.async_accumulate_grad_in_cpu_via_gpu(param)

    def own_accumulation_off(self) -> AbstractContextManager[None]:
        return shadowed(self.wrapper, async_accumulate_grad_in_cpu_via_gpu=lambda *args, **kwargs: None)

    def submit_zero_gradients(self, params: list[Any]) -> None:
        """Passes zeros to DeepSpeed as these parameters' reduced gradients of the last micro-batch."""
        with self.adapter.boundary_set(True), torch.no_grad():
            for param in params:
                param.grad, param.grad_accum = torch.zeros_like(param), None
                self.adapter.gradient_of(param)
                self.wrapper.copy_grads_in_partition(param)
        accelerator().synchronize()  # The copies to the CPU are asynchronous.

    def _position(self, param: Tensor) -> list[int]:
        """Returns the group, the start in the parameter, the start in the partition, and the length."""
        return self.wrapper.grad_position[self.adapter.key_of(param)]

    def _add(self, param: Tensor, earlier: Tensor) -> None:
        _, source, _, length = self._position(param)
        gradient = self.adapter.gradient_of(param)
        assert gradient is not None
        own = gradient.detach().view(-1).narrow(0, source, length)
        own.add_(earlier.to(own.device, non_blocking=True))
