"""Adapts DeepSpeedZeroOptimizer_Stage3, which runs ZeRO-3."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import chain
from types import SimpleNamespace
from typing import Any

from ...run_info import Family
from ...utils.lazy import accelerator, dist, torch
from ...utils.shadow import shadowed
from ...utils.tensors import zero_gradient
from ...utils.types import Dtype, Module, Optimizer, ProcessGroup, Tensor
from .. import own_partition, parallel
from ..hooks import points
from ..hooks.calls import CombineNorms
from ..hooks.points import ZERO3, Hooks
from .adapter import MasterSlice
from .zero import ZeroAdapter


def number_of(param: Tensor) -> int:
    """It is the same on all ranks."""
    return getattr(param, "ds_id", -1)


def needs_gather(param: Any) -> bool:
    return bool(param.ds_status.name == "NOT_AVAILABLE")


def only_partition_group(model: Module) -> ProcessGroup | None:
    """Returns the ranks over which all of the model's weights are partitioned, or None if there are several groups."""
    groups = {param.ds_process_group for param in model.parameters() if hasattr(param, "ds_process_group")}
    return groups.pop() if len(groups) == 1 else None


def trace_to_compare(coordinator: Any) -> list[Module] | None:
    """Until the order of the modules is on record, the ranks compare it in each pass."""
    if coordinator.is_complete_trace():
        return None
    return list(vars(coordinator).get("_PartitionedParameterCoordinator__submodule_order", ()))


class Zero3Adapter(ZeroAdapter):
    family = Family.ZERO3
    is_submitting_zeros = False  # That is no reduction, and one rank may do it alone.

    @property
    def parameter_offload(self) -> Any:
        """It hooks the modules, and holds the coordinators. It is None early in the build."""
        return vars(self.wrapper).get("parameter_offload")

    @property
    def gatherers(self) -> list[object]:
        """Before 0.15.4, training and evaluation have a coordinator each."""
        offload = self.parameter_offload
        if offload is None:
            return []
        if hasattr(offload, "param_coordinators"):
            return [offload, *(offload.get_param_coordinator(training) for training in (True, False))]
        return [offload, offload.get_param_coordinator()]

    def params_in_bucket(self, dtype: Dtype | None) -> list[Tensor]:
        """From 0.17.2 each dtype has its own bucket."""
        return self.wrapper.params_in_ipg_bucket if dtype is None else self.wrapper.ipg_buckets[dtype].params

    @property
    def offloads(self) -> bool:
        return bool(self.wrapper.offload_optimizer)

    @property
    def inner_optimizers(self) -> list[Optimizer]:
        """Partial offload steps some sub-groups with a second optimizer."""
        return [self.inner] if (backup := self.backup) is None else [self.inner, backup]

    @property
    def backup(self) -> Optimizer | None:
        return vars(self.wrapper).get("backup_optimizer")

    def masters_of_backup(self) -> list[Tensor]:
        places = self.wrapper.subgroup_to_device if self.backup is not None else {}
        return [master for index, master in enumerate(self.masters()) if places.get(index, "cpu") != "cpu"]

    def stepped_masters(self) -> Iterator[tuple[Optimizer, dict[str, Any], Tensor]]:
        """The two optimizers share all groups but the first."""
        elsewhere = set(self.masters_of_backup())
        for inner in self.inner_optimizers:
            for group in inner.param_groups:
                own = (master for master in group["params"] if (master in elsewhere) == (inner is self.backup))
                yield from ((inner, group, master) for master in own)

    def drop_secondary_copies(self) -> None:
        own_partition.drop_secondary_copies(self.engine.raw.module)

    def model_in_order_of_buffer(self) -> AbstractContextManager[None]:
        """Makes the wrapper see a model with just the parameters of its flat buffer, in their order there."""
        return shadowed(self.wrapper, module=SimpleNamespace(parameters=self.parameters))

    def own_weights(self) -> list[Tensor]:
        return [flat for flat in self.wrapper.fp16_partitioned_groups_flat if flat is not None]  # The rest is on disk.

    def gathered_weights(self) -> dict[Tensor, Tensor]:
        persistent = self.wrapper.persistent_parameters
        return {it: it.data for it in persistent if it.ds_status.name == "AVAILABLE" and it.numel() == it.ds_numel}

    def weight_marks(self) -> list[int]:
        """GatheredParameters writes to the whole on one rank, and then to the part on all."""
        parts = chain.from_iterable(self.wrapper.fp16_partitioned_groups)
        return [param._version + part._version for param, part in zip(self.parameters(), parts)]

    def gathered_dtype(self, param: Tensor) -> Dtype:
        """torch_autocast marks the parameter, up to 0.17.5 under the second name."""
        return getattr(param, "comm_dtype", getattr(param, "autocast_dtype", param.dtype))

    def partition_group(self, index: int) -> ProcessGroup:
        return getattr(self.parameter_groups()[index][0], "ds_process_group", self.wrapper.dp_process_group)

    def rescaled(self, ratio: float) -> None:
        if hasattr(self.wrapper, "_loco_err_buf_update"):  # ZeRO++ keeps its quantization error scaled.
            self.wrapper._loco_err_buf_update(False, ratio)

    def gradient_buffer(self, param: Any) -> Tensor:
        """This rank's partition of the gradient accumulates in this buffer."""
        return self.wrapper._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[param.ds_id]

    def _drop_sums(self) -> None:
        self.wrapper.zero_grad()  # Each parameter's next gradient then overwrites its buffer.
        self.wrapper.reset_cpu_buffers()
        # Before 0.18.3, another engine's backward through this model leaves its last gradients in a bucket.
        vars(self.wrapper).get("params_in_ipg_bucket", []).clear()
        for bucket in vars(self.wrapper).get("ipg_buckets", {}).values():
            bucket.params, bucket.elements = [], 0

    def complete_gradients(self) -> None:
        if hasattr(self.wrapper, "_fill_missing_grad_partitions"):
            self.wrapper._fill_missing_grad_partitions()

    @property
    def has_offloaded(self) -> bool:
        """The script may set the boundary long before the backward that copies the gradients to the CPU."""
        return self.offloads and self.at_boundary and bool(self.wrapper.norm_for_param_grads)

    def count_as_written(self, param: Any) -> None:
        """Newer releases copy only such parameters' buffers to the CPU."""
        if param.requires_grad and self._first_element(param) < param.ds_numel:
            vars(self.wrapper).get("_offload_boundary_param_ids", set()).add(param.ds_id)

    def without_offload(self) -> AbstractContextManager[None]:
        """Makes the script's accessors use the buffers, and not the copies on the CPU."""
        return shadowed(self.wrapper, offload_optimizer=False)

    def accumulating(self, add: bool) -> AbstractContextManager[None]:
        """Makes partition_grads add to the buffers, or overwrite them."""
        return shadowed(self.wrapper, micro_step_id=int(add))

    def submit_zero_gradients(self, params: list[Tensor]) -> None:
        """Passes zeros to DeepSpeed as these parameters' reduced gradients of the last micro-batch."""
        device = accelerator().current_device_name()
        with self.boundary_set(True), torch.no_grad(), shadowed(self, is_submitting_zeros=True):
            for param in params:
                param.grad = zero_gradient(param)  # It is empty, but older releases expect one.
                zeros = torch.zeros_like(self.gradient_buffer(param), device=device)
                self.wrapper.partition_grads([param], [zeros])
        accelerator().synchronize()  # The copies to the CPU are asynchronous.

    def clear_offloaded(self, params: list[Tensor]) -> None:
        """Zeroes the gradients in place, to spare copies. Only submit_zero_gradients() reaches the disk, though."""
        if self.wrapper.swap_optimizer:
            return self.submit_zero_gradients(params)
        unwritten = set(params)
        for param in params:
            self.gradient_buffer(param).zero_()
        for piece in self.master_slices:
            if piece.param in unwritten:
                piece.gradient.zero_()
        self.discard_gradients(params)

    def groups_taken_from(self, group_of: dict[Tensor, int]) -> AbstractContextManager[None]:
        """Makes each sub-group step with the settings of the group that its parameters came from."""
        mapping = {index: group_of[params[0]] for index, params in enumerate(self.parameter_groups())}
        return shadowed(self.wrapper, sub_group_to_group_id=mapping)

    def weights_copied_after_step(self) -> AbstractContextManager[None]:
        """Makes the CPU Adam kernel leave the model's weights to a separate, later copy."""
        return shadowed(self.wrapper, _can_copy_back_from_cpu_adam=lambda *args, **kwargs: False)

    @property
    def sums_norms_on_host(self) -> bool:
        """This holds up to 0.14.4."""
        return "get_global_norm" in vars(sys.modules[ZERO3.module])

    def _read_norm(self) -> float:
        """Where the step sums the groups' norms on the host, we do that early, and one read serves both."""
        if not self.sums_norms_on_host or not all(map(torch.is_tensor, self._norm_result)):
            return super()._read_norm()
        unmarked = [norm.masked_fill(norm < 0, math.inf) for norm in self._norm_result]
        if not self.step.has_question:
            return parallel.combine_norms([sys.modules[ZERO3.module].get_global_norm(unmarked)])
        (squares,) = self.step.read([sum(norm**2.0 for norm in unmarked)])  # These are that function's own bits.
        return parallel.combine_norms([math.sqrt(squares)])

    def inner_hooks(self) -> Hooks:
        return [*super().inner_hooks(), points.ZERO3_TOTAL_NORM.on(_sum_once)]

    def _offloaded_gradient(self, piece: MasterSlice) -> Tensor:
        """With NVMe the master's gradient is on disk, but the sum that it was copied from is not."""
        if self.is_on_disk(piece):
            return self.gradient_buffer(piece.param)[: piece.length]
        return super()._offloaded_gradient(piece)

    def is_on_disk(self, piece: MasterSlice) -> bool:
        return bool(self.wrapper._swappable_optimizer_subgroup(piece.group))

    def own_weight(self, param: Any) -> tuple[Tensor | None, int, bool]:
        if not hasattr(param, "ds_tensor"):
            return super().own_weight(param)
        part, first = param.ds_tensor, self._first_element(param)
        in_memory = part.numel() == param.partition_numel() and part.final_location != "nvme"
        return part[: max(0, param.ds_numel - first)] if in_memory else None, first, False

    def _first_element(self, param: Any) -> int:
        group = getattr(param, "ds_process_group", self.wrapper.dp_process_group)
        return int(param.partition_numel() * dist.get_rank(group))

    def parameters_by_group(self) -> list[list[Tensor]]:
        groups: list[list[Tensor]] = [[] for _ in self.inner.param_groups]
        for index, params in enumerate(self.parameter_groups()):
            groups[self.wrapper.sub_group_to_group_id[index]] += params
        return groups

    def parameter_groups(self) -> list[list[Any]]:
        return self.wrapper.fp16_groups

    def _call_norm_method(self) -> None:
        self.wrapper._get_norm_groups()

    def masters(self) -> list[Tensor]:
        return list(self.wrapper.fp32_partitioned_groups_flat)

    def _slice_masters(self) -> Iterator[MasterSlice]:
        for index, params in enumerate(self.parameter_groups()):
            master, start = self.wrapper.fp32_partitioned_groups_flat[index], 0
            for param in params:
                size, first = param.partition_numel(), self._first_element(param)
                if first < param.ds_numel:
                    yield MasterSlice(param, index, master, start, min(size, param.ds_numel - first), first)
                start += size


def _sum_once(total: CombineNorms, adapter: Zero3Adapter) -> object:
    norms, step = total.norms, adapter.step
    was_read = norms is adapter._norm_result and all(map(torch.is_tensor, norms)) and not step.norm_is_bad
    return step.scaled_norm if was_read else total.proceed()
