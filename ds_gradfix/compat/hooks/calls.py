"""The calls at the hook points. They give our own names to the arguments that a hook may read or replace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

from ...step import Phase
from ...utils.lazy import torch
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
    def is_for_engine(self) -> bool:
        return True

    @property
    def is_on_wrapper(self) -> bool:
        """DeepSpeed's own optimizer holds no parameter but the engine's."""
        owner = getattr(self._original, "__self__", None)
        return owner is not None and not isinstance(owner, torch.nn.Module)

    @property
    def misses_model(self) -> bool:
        return False


class TorchZeroGrad(ZeroGrad):
    __slots__ = ()
    owner: Leading[Any] = Leading()

    @property
    def is_for_engine(self) -> bool:
        """It is for the user's optimizer or a proxy of it, or for a module that has all the trained parameters."""
        adapter: Any = self._adapter
        if isinstance(self.owner, torch.nn.Module):
            return adapter.trains_only(self.owner.parameters())
        return getattr(self.owner, "param_groups", None) is adapter.inner.param_groups

    @property
    def misses_model(self) -> bool:
        """A wrapper has given the user's optimizer master weights in place of the model's parameters."""
        adapter: Any = self._adapter
        return not isinstance(self.owner, torch.nn.Module) and adapter.wrapper is not adapter.inner


class ScriptClip(Call):
    __slots__ = ()
    given: Named[Iterable[Tensor]] = Named("parameters", default=(), position=0)
    _max_norm: Named[float | None] = Named("max_norm", position=1)
    _norm_type: Named[float] = Named("norm_type", default=2, position=2)

    @property
    def params(self) -> list[Tensor]:
        """A generator can be read only once, so the rest of the chain gets the list."""
        self.given = params = [self.given] if torch.is_tensor(self.given) else list(self.given)
        return params

    def leave_out_engine(self) -> None:
        own = set(map(id, self._adapter.parameters()))  # type: ignore[attr-defined]
        self.given = [param for param in self.params if id(param) not in own]

    @property
    def limit(self) -> float:
        """It is infinite if the call only reads the norm. Scripts also pass 0 or None to DeepSpeed for "no limit"."""
        limit = float(self._kwargs.get("clip_value", self._max_norm) or 0)
        return limit if limit > 0 else math.inf

    @property
    def is_by_value(self) -> bool:
        return self._original.__name__ == "clip_grad_value_"

    @property
    def is_like_deepspeeds(self) -> bool:
        """It clips the 2-norm of all the parameters that the engine trains."""
        is_2_norm = not self.is_by_value and float(self._norm_type) == 2
        return is_2_norm and self._adapter.trains_only(self.params)  # type: ignore[attr-defined]

    @property
    def is_in_vain(self) -> bool:
        """In plain PyTorch it would clip gradients of this engine, and on stock it does not reach them."""
        adapter: Any = self._adapter
        loop = adapter.training_loop
        if adapter.step.phase > Phase.BACKWARD or (loop and loop.is_trainer and not loop.in_micro_batch):
            return False  # The script has replaced DeepSpeed's clipping, or Trainer repeats max_grad_norm.
        is_late = loop and loop.backwards and (loop.waiting_update or not adapter.step.backwards)
        is_accelerates = isinstance(self._original, MethodType)
        if not (is_late or (adapter.step.backwards and (adapter.partitioned or is_accelerates))):
            return False
        return self.limit < math.inf and not set(map(id, adapter.parameters())).isdisjoint(map(id, self.params))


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
