"""DeepSpeedZeroOptimizer_Stage3."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from ..facts import Family
from .adapter import MasterSlice
from .lazy import dist
from .shadow import shadowed
from .zero import ZeroAdapter


class Zero3Adapter(ZeroAdapter):
    family = Family.ZERO3

    @property
    def offloads(self) -> bool:
        return bool(self.optimizer.offload_optimizer)

    @property
    def inner_optimizers(self) -> list[Any]:
        """Partial offload steps some sub-groups with a second optimizer."""
        backup = vars(self.optimizer).get("backup_optimizer")
        return [self.inner] if backup is None else [self.inner, backup]

    def update_scale(self, overflow: bool) -> None:
        before = self.loss_scale
        super().update_scale(overflow)
        if self.loss_scale != before and hasattr(self.optimizer, "_loco_err_buf_update"):
            self.optimizer._loco_err_buf_update(overflow, self.loss_scale / before)

    def groups_taken_from(self, group_of: dict[Any, int]) -> AbstractContextManager[None]:
        """Inside, each sub-group steps with the settings of the group that its parameters came from."""
        mapping = {index: group_of[params[0]] for index, params in enumerate(self.parameter_groups())}
        return shadowed(self.optimizer, sub_group_to_group_id=mapping)

    def weights_copied_after_step(self) -> AbstractContextManager[None]:
        """Inside, the CPU Adam kernel leaves writing the model's weights to a separate, later copy."""
        return shadowed(self.optimizer, _can_copy_back_from_cpu_adam=lambda *args, **kwargs: False)

    def parameter_groups(self) -> list[list[Any]]:
        return self.optimizer.fp16_groups

    def _call_norm_method(self) -> None:
        self.optimizer._get_norm_groups()

    def _find_master_slices(self) -> Iterator[MasterSlice]:
        for index, params in enumerate(self.parameter_groups()):
            master, start = self.optimizer.fp32_partitioned_groups_flat[index], 0
            for param in params:
                size = param.partition_numel()
                first = size * dist.get_rank(getattr(param, "ds_process_group", self.optimizer.dp_process_group))
                if first < param.ds_numel:
                    yield MasterSlice(param, index, master, start, min(size, param.ds_numel - first), first)
                start += size
