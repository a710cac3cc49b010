"""The calls at the hook points. They give our own names to the arguments that a hook may read or replace."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...utils.types import Dtype, Module, ProcessGroup, Tensor
from .call import Call, Leading, Named


class EngineBuild(Call):
    __slots__ = ()
    model: Named[Module] = Named("model")
    params: Named[object] = Named("model_parameters")
    scheduler: Named[object] = Named("lr_scheduler")
    config: Named[Any] = Named("config_class")


class OfModel(Call):
    __slots__ = ()
    model: Named[Module] = Named("module", position=0)


class Build(Call):
    __slots__ = ()
    contiguous_gradients: Named[bool] = Named("contiguous_gradients")
    predivide_factor: Named[float] = Named("gradient_predivide_factor")


class Save(Call):
    __slots__ = ()
    folder: Named[str | Path] = Named("save_dir", position=0)
    tag: Named[object] = Named("tag", position=1)
    leaves_out_frozen: Named[bool | None] = Named("exclude_frozen_parameters", position=4)


class Load(Call):
    __slots__ = ()
    folder: Named[str | Path] = Named("load_dir", position=0)
    tag: Named[object] = Named("tag", position=1)
    with_optimizer: Named[bool] = Named("load_optimizer_states", default=True, position=3)
    with_scheduler: Named[bool] = Named("load_lr_scheduler_states", default=True, position=4)
    module_only: Named[bool | None] = Named("load_module_only", position=5)
    own_loader: Named[object] = Named("custom_load_fn", position=6)

    @staticmethod
    def found_checkpoint(result: Any) -> bool:
        return bool(result) and result[0] is not None  # A load returns the path and the client state.


class Forward(Call):
    __slots__ = ()

    @property
    def inputs(self) -> object:
        return self._args, self._kwargs

    @property
    def keywords(self) -> dict[str, Any]:
        return self._kwargs

    @keywords.setter
    def keywords(self, keywords: dict[str, Any]) -> None:
        self._kwargs = keywords


class Route(Call):
    __slots__ = ()

    @property
    def router(self) -> Any:
        return self._original.__self__  # type: ignore[attr-defined]


class FetchModule(Call):
    __slots__ = ()
    module: Leading[Module] = Leading()


class GatherWeights(Call):
    __slots__ = ()
    params: Leading[Iterable[Tensor]] = Leading()


class OfCoordinator(Call):
    __slots__ = ()

    @property
    def coordinator(self) -> Any:
        return self._original.__self__  # type: ignore[attr-defined]


class Fetch(FetchModule, OfCoordinator):
    __slots__ = ()
    is_forward: Named[bool] = Named("forward", position=1)


class ReduceZero3Bucket(Call):
    __slots__ = ()
    dtype: Named[Dtype | None] = Named("communication_data_type", optional=True)


class Backward(Call):
    __slots__ = ()
    loss: Named[Tensor] = Named("loss", position=0)
    divides: Named[bool] = Named("scale_wrt_gas", default=True)  # It divides by the accumulation steps.


class OutputGradient(Call):
    __slots__ = ()
    gradient: Leading[Tensor] = Leading()


class OfParameter(Call):
    __slots__ = ()
    param: Leading[Tensor] = Leading()


class SetGradient(Call):
    __slots__ = ()
    param: Named[Tensor] = Named("param", position=1)


class Allreduce(Call):
    __slots__ = ()
    gradients: Named[list[Tensor] | None] = Named("grads", position=0)


class AllreduceExperts(Call):
    __slots__ = ()
    by_expert_group: Leading[dict[str, list[Tensor]]] = Leading()


class ReduceBucket(Call):
    __slots__ = ()
    dtype: Named[Dtype | None] = Named("comm_dtype", optional=True, position=0)


class ReportBucket(Call):
    __slots__ = ()
    dtype: Named[Dtype | None] = Named("dtype", optional=True, position=2)


class ReduceSlices(Call):
    __slots__ = ()
    divides: Named[bool | None] = Named("divide", optional=True)  # It divides by the number of ranks.
    slices: Named[Sequence[object]] = Named("bucket", position=0)
    group: Named[ProcessGroup | None] = Named("process_group", optional=True)
    owner: Named[int | None] = Named("rank", optional=True)  # Only this rank of the group gets the sum.


class CutPartition(Call):
    __slots__ = ()
    group: Named[int | None] = Named("param_group_idx", optional=True)


class Partition(Call):
    __slots__ = ()
    params: Named[list[Tensor]] = Named("params_to_release", position=0)
    gradients: Named[list[Tensor]] = Named("grad_partitions", position=1)


class Scan(Call):
    __slots__ = ()
    across_ranks: Named[bool | None] = Named("partition_gradients")


class ScaleUpdate(Call):
    __slots__ = ()
    overflow: Leading[bool] = Leading()


class CombineNorms(Call):
    __slots__ = ()
    norms: Leading[Sequence[Tensor | float]] = Leading()


class Clip(Call):
    __slots__ = ()
    params: Named[Iterable[Tensor]] = Named("parameters", position=0)


class InnerStep(Call):
    __slots__ = ()

    @property
    def kernel_unscales(self) -> bool:
        """Some kernels are given the scale or the gradients, and unscale and clip by themselves."""
        return bool(self._kwargs)

    @property
    def gradient_factor(self) -> float | None:
        """Returns what the kernel multiplies the gradients by, or None if it is given gradients or a scale."""
        known = set(self._kwargs) <= {"grad_scale", "bf16_copy", "fp16_param_groups"}  # These are CPU Adam's.
        return float(self._kwargs.get("grad_scale", 1)) if known else None
