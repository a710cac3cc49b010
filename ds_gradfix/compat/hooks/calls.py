"""The calls at the hook points. They give our own names to the arguments that a hook may read or replace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...utils.types import Dtype, Module, Tensor
from .call import Call, Leading, Named


class EngineBuild(Call):
    __slots__ = ()
    model: Named[Module] = Named("model")
    params: Named[object] = Named("model_parameters")
    scheduler: Named[object] = Named("lr_scheduler")
    config: Named[Any] = Named("config_class")


class TakeOptimizer(Call):
    __slots__ = ()
    optimizer: Named[Any] = Named("client_optimizer", position=0)  # It may also be None, or a function that makes one.


class OfModel(Call):
    __slots__ = ()
    model: Named[Module] = Named("module", position=0)


class PlaceModel(Call):
    __slots__ = ()
    model: Named[Module] = Named("model", position=0)


class WrapConstructor(Call):
    __slots__ = ()
    dtype: Named[Dtype | None] = Named("target_fp_dtype", position=1)


class OfTensors(Call):
    __slots__ = ()
    tensors: Leading[list[Tensor]] = Leading()


class ConvertWeights(Call):
    __slots__ = ()
    state: Named[dict[str, Tensor]] = Named("state_dict")
    mapping: Named[list[object]] = Named("weight_mapping")


class Build(Call):
    __slots__ = ()
    contiguous_gradients: Named[bool] = Named("contiguous_gradients")
    predivide_factor: Named[float] = Named("gradient_predivide_factor")


class Save(Call):
    __slots__ = ()
    folder: Named[str | Path] = Named("save_dir", position=0)
    tag: Named[object] = Named("tag", position=1)
    leaves_out_frozen: Named[bool | None] = Named("exclude_frozen_parameters", position=4)


class Write(Call):
    __slots__ = ()
    content: Named[object] = Named("obj", position=0)


class TorchSave(Write):
    __slots__ = ()
    file: Named[object] = Named("f", position=1)


class SavePretrained(Call):
    __slots__ = ()
    folder: Named[object] = Named("save_directory", position=0)
    is_main: Named[bool] = Named("is_main_process", default=True)
    state_dict: Named[dict[str, Tensor] | None] = Named("state_dict")
    library = "transformers.modeling_utils"


class SaveAdapter(SavePretrained):
    __slots__ = ()
    library = "peft.peft_model"


class OfSavedModel(Call):
    __slots__ = ()
    model: Named[Module] = Named("model", position=0)


class TrainerSave(Call):
    __slots__ = ()
    folder: Named[str | None] = Named("output_dir", position=0)
    is_checkpoint: Named[bool | None] = Named("_internal_call", position=1)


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


class BuildWarmup(Call):
    __slots__ = ()
    optimizer: Named[Any] = Named("optimizer", position=0)
    peak: Named[object] = Named("warmup_max_lr", position=2)


class TopKGating(Call):
    __slots__ = ()
    logits: Named[Tensor] = Named("logits")
    drops_tokens: Named[bool] = Named("drop_tokens", default=True)
    drop_policy: Named[str] = Named("drop_policy", default="probs")


class ExchangeSequence(Call):
    __slots__ = ()
    tensor: Named[Tensor] = Named("input")
    split: Named[int] = Named("scatter_idx")
    joined: Named[int] = Named("gather_idx")


class TiledLoss(Call):
    __slots__ = ()
    loss_of_tile: Named[Callable[..., Tensor]] = Named("fn")
    x: Named[Tensor] = Named("x")
    y: Named[Tensor] = Named("y")
    mask: Named[Tensor | None] = Named("mask")
    tiles: Named[int] = Named("shards")
    params: Named[list[Tensor]] = Named("compute_params")

    def repeater(self) -> Callable[..., tuple[Tensor, tuple[Tensor | None, ...]]]:
        """Returns this forward as a function of (loss_of_tile, x, y, mask), which keeps no activation alive.

        That function returns the loss, and the gradients as the backward must return them.
        """
        forward, owner, rest = self._original.__func__, self._args[1], self._args[5:]  # type: ignore[attr-defined]

        def repeat(loss_of_tile: object, *inputs: Tensor | None) -> tuple[Tensor, tuple[Tensor | None, ...]]:
            saved: list[Tensor] = []
            loss = forward(SimpleNamespace(save_for_backward=saved.append), loss_of_tile, owner, *inputs, *rest)
            return loss, (None, None, saved[0], None, None, *(None for _ in rest))

        return repeat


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


class ZeroGrad(Call):
    __slots__ = ()

    @property
    def is_engines(self) -> bool:
        """The engine's zero_grad only sets each `.grad` to None. The optimizer's also resets ZeRO's own sums."""
        return self._original.__self__ is self._adapter.engine.raw  # type: ignore[attr-defined]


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
