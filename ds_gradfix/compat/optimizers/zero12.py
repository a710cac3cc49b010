"""Adapts DeepSpeedZeroOptimizer, which runs ZeRO-1 and ZeRO-2."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from operator import itemgetter
from typing import Any

from ...run_info import Family
from ...utils.lazy import torch
from ...utils.shadow import shadowed
from ...utils.tensors import set_gradient, zero_gradient
from ...utils.types import Dtype, ProcessGroup, Tensor
from .adapter import MasterSlice
from .zero import ZeroAdapter


class Zero12Adapter(ZeroAdapter):
    family = Family.ZERO12

    @property
    def offloads(self) -> bool:
        return bool(self.wrapper.cpu_offload)

    @property
    def norms_in_a_step(self) -> int:
        return len(self.parameter_groups()) if self.computes_norm else 0

    @property
    def sums(self) -> dict[int, Sequence[Tensor] | None]:
        """Maps each group to the running sum of its reduced gradients. It is empty before 0.17.6."""
        return vars(self.wrapper).get("all_grad_tensors", {})

    @property
    def finished_sums(self) -> dict[int, Sequence[Tensor] | None]:
        """Maps each group to this rank's partition of the gradient, as the step will take it."""
        return self.wrapper.averaged_gradients

    def widen_running_sums(self) -> bool:
        """Converts the sums that the next backward adds to into fp32. Returns whether any was narrower."""
        sums = list(filter(None, vars(self.wrapper).get("all_grad_tensors", self.finished_sums).values()))
        narrow = [each for each in sums if any(part.dtype != torch.float32 for part in each)]
        for each in narrow:
            each[:] = [part.float() for part in each]
        return bool(narrow)

    def keep_table_of_sums(self, table: dict[int, Sequence[Tensor] | None]) -> None:
        """Makes `table` the one in use again, with the content of the one that has replaced it."""
        if self.finished_sums is not table:
            table.clear()
            table.update(self.finished_sums)
            self.wrapper.averaged_gradients = table

    @property
    def accumulates_aside(self) -> bool:
        """ZeRO-1 with a wider accumulation dtype keeps the local sum in param.grad_accum."""
        return bool(self.wrapper.use_grad_accum_attribute)

    def local_sum(self, param: Any) -> Tensor | None:
        """Brings grad_accum up to date, and returns it. Older releases do that only after the whole backward."""
        if param.grad is not None:
            fresh, param.grad = param.grad.to(self.wrapper.gradient_accumulation_dtype), None
            param.grad_accum = fresh if param.grad_accum is None else param.grad_accum.add_(fresh)
        return param.grad_accum

    def forget_local_sums(self) -> None:
        for param in chain.from_iterable(self.wrapper.bit16_groups):
            param.grad_accum = None

    def uncounted_sums(self) -> set[int]:
        if self.can_discard_parts and not (self.frees_gradients or self.engine.accumulates_by_script):
            return self.usage.reached or set()  # ZeRO-1 reduces only in the last micro-batch, which is not counted yet.
        aside = self.parameters() if self.accumulates_aside and not self.may_hold_micro_batches else ()
        return super().uncounted_sums() | {id(it) for it in aside if getattr(it, "grad_accum", None) is not None}

    @property
    def tracks_offloaded_sums(self) -> bool:
        """From 0.20, DeepSpeed knows for each parameter where its sum is."""
        return "_offload_unpublished_param_ids" in vars(self.wrapper)

    @property
    def can_discard_parts(self) -> bool:
        return self.offloads and self.engine.at_boundary and bool(self.usage.reached) and not self.tracks_offloaded_sums

    @property
    def forgets_micro_batches(self) -> bool:
        return bool(self.sums) and self.engine.has_old_backward and self.frees_gradients and not self.offloads

    def _drop_sums(self) -> None:
        self.forget_local_sums()
        for table in (self.sums, self.finished_sums):
            table.update(dict.fromkeys(table))
        if self.offloads:
            self.wrapper.reset_cpu_buffers()
            for name in ("accumulated", "partition_only", "unpublished"):  # Newer releases list the sums in these.
                vars(self.wrapper).get(f"_offload_{name}_param_ids", set()).clear()

    def gradient_of(self, param: Tensor) -> Tensor | None:
        return self.local_sum(param) if self.accumulates_aside else param.grad

    def put_gradient(self, param: Tensor, gradient: Tensor | None) -> None:
        if self.accumulates_aside:
            vars(param)["grad_accum"] = gradient
        else:
            set_gradient(param, gradient)

    def take_gradient(self, param: Tensor) -> Tensor | None:
        gradient = self.gradient_of(param)
        self.put_gradient(param, None)
        return gradient

    @property
    def frees_gradients(self) -> bool:
        """ZeRO-2 reduces and frees them during each backward. ZeRO-1 keeps them all until the step's last one."""
        return bool(self.wrapper.partition_gradients)

    @property
    def bucket_size(self) -> int:
        return int(self.wrapper.reduce_bucket_size)

    @staticmethod
    def is_complete(param: Tensor) -> bool:
        """DeepSpeed's tiled layers mark a gradient to which more tiles will add."""
        return bool(getattr(param, "ds_grad_is_ready", True))

    def was_reduced(self, param: Tensor) -> bool:
        return bool(self.wrapper.params_already_reduced[self.key_of(param)])

    def keeps_reduced_gradient(self, param: Tensor) -> bool:
        """Whether the step takes this rank's part from what the reduction leaves in the parameter."""
        wrapper = self.wrapper
        # From 0.19.8, the reduction itself adds to a wider sum, and the parameter is left with a view of the bucket.
        is_compact = getattr(wrapper, "_use_compact_grad_partition_buffer", None)
        if self.offloads or (is_compact is not None and is_compact(wrapper._get_param_group_idx(param))):
            return False
        return bool(wrapper.is_param_in_current_partition[self.key_of(param)])

    def not_buffering(self, params: Container[Tensor]) -> AbstractContextManager[None]:
        """Within the block, their reduced gradients are not copied into the partition's buffer on the device."""
        if self.offloads:
            return nullcontext()
        copy = self.wrapper.copy_grads_in_partition

        def copy_others(param: Tensor, *args: Any, **kwargs: Any) -> object:
            return None if param in params else copy(param, *args, **kwargs)

        return shadowed(self.wrapper, copy_grads_in_partition=copy_others)

    def counting_ranks_in(self, group: ProcessGroup) -> AbstractContextManager[None]:
        """Within the block, ZeRO takes this group for all of its data-parallel ranks."""
        return shadowed(self.wrapper, dp_process_group=group)

    def cancel_deferred_clearing(self) -> set[Tensor]:
        """With overlap_comm, ZeRO may clear the other ranks' gradients a bucket later. Returns their parameters."""
        deferred = self.wrapper.previous_reduced_grads or []
        lists = list(deferred.values()) if isinstance(deferred, dict) else [deferred]
        params = set(chain.from_iterable(lists))
        for each in lists:
            each.clear()
        return params

    def keys_in_bucket(self, dtype: Dtype | None = None) -> tuple[int, ...]:
        """Lists the parameters that are about to be reduced, in order. From 0.17.2 each dtype has its own bucket."""
        buckets = vars(self.wrapper).get("ipg_buckets")
        if buckets is None:
            entries = self.wrapper.params_in_ipg_bucket
        else:
            entries = chain(*(buckets[each].params for each in ([dtype] if dtype else sorted(buckets, key=str))))
        return tuple(map(itemgetter(2), entries))

    def params_in_bucket(self, dtype: Dtype | None) -> list[Tensor]:
        return [self.wrapper.param_dict[key] for key in self.keys_in_bucket(dtype)]

    def has_bucket(self, dtype: Dtype) -> bool:
        return dtype in self.wrapper.ipg_buckets

    def refile_large_gradient(self) -> bool:
        """Files a gradient that is larger than a bucket under that bucket's dtype. Returns whether it was elsewhere."""
        filed = self.wrapper.extra_large_param_to_reduce
        right = {self.wrapper.get_param_comm_dtype(param): param for param in filed.values()}
        self.wrapper.extra_large_param_to_reduce = right
        return right.keys() != filed.keys()

    def queue_for_reduction(self, param: Tensor, group: int) -> None:
        """Zeros stand in where this rank has no gradient. The parameter may have been reduced before."""
        wrapper = self.wrapper
        if not vars(wrapper).get("ready_for_gradients", True):  # From 0.16.5, the first gradient allocates the buckets.
            getattr(wrapper, "setup_buckets", wrapper.backward_prologue)()
        if self.gradient_of(param) is None:
            param.grad = zero_gradient(param)
            self.usage.stand_ins.add(id(param))
            self.gradient_of(param)
        wrapper.params_already_reduced[self.key_of(param)] = False
        wrapper.reduce_independent_p_g_buckets_and_remove_grads(param, group)

    def _stock_finds_bad_gradient(self) -> bool:
        if vars(self.wrapper).get("check_grad_overflow"):
            return True
        return self.wrapper.dtype != torch.bfloat16 and self.computes_norm and super()._stock_finds_bad_gradient()

    def parameter_groups(self) -> list[list[Tensor]]:
        return self.wrapper.bit16_groups

    def own_weights(self) -> list[Tensor]:
        return self._own_partitions(self.wrapper.bit16_groups_flat)

    def _call_norm_method(self) -> None:
        self.wrapper.scaled_global_norm()

    def masters(self) -> list[Tensor]:
        return list(self.wrapper.single_partition_of_fp32_groups)

    def _slice_masters(self) -> Iterator[MasterSlice]:
        return self._slice_partitions(self.wrapper.round_robin_bit16_groups, self.wrapper.bit16_groups_flat)
