"""The calls at the hook points that belong to no engine."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ...utils.types import Dtype, Module, Tensor
from .call import Call, Leading, Named


class TakeOptimizer(Call):
    __slots__ = ()
    optimizer: Named[Any] = Named("client_optimizer", position=0)  # It may also be None, or a function that makes one.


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


class TiledCompute(Call):
    __slots__ = ()
    reduction: Named[str | None] = Named("output_reduction")


class TiledLogits(Call):
    __slots__ = ()
    labels: Named[Tensor] = Named("shift_labels")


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
