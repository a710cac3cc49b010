"""DeepSpeedZeroOptimizer: stages 1 and 2."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..facts import Family
from .adapter import MasterSlice, slices_of_partition
from .lazy import dist
from .zero import ZeroAdapter


class Zero12Adapter(ZeroAdapter):
    family = Family.ZERO12

    @property
    def offloads(self) -> bool:
        return bool(self.optimizer.cpu_offload)

    def parameter_groups(self) -> list[list[Any]]:
        return self.optimizer.bit16_groups

    def _call_norm_method(self) -> None:
        self.optimizer.scaled_global_norm()

    def _find_master_slices(self) -> Iterator[MasterSlice]:
        optimizer = self.optimizer
        for index, params in enumerate(optimizer.round_robin_bit16_groups):
            flat, master = optimizer.bit16_groups_flat[index], optimizer.single_partition_of_fp32_groups[index]
            rank = dist.get_rank(optimizer.real_dp_process_group[index])
            yield from slices_of_partition(params, index, flat, master, rank)
