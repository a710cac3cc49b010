"""Turns the plain model into one rank's share of it: a pipeline stage, its experts, or its tensor-parallel branch."""

from __future__ import annotations

from typing import Any

import torch
from torch import distributed, nn
from torch.distributed import ProcessGroup

from . import model
from .case import MICRO_BATCH, Case


class _Groups:
    """The `mpu` object that Megatron hands to DeepSpeed."""

    def offer(self, kind: str, members: torch.Tensor) -> ProcessGroup:
        """Adds the getters for one kind of group, and returns this rank's group. Each row of `members` is a group."""
        group, _ = distributed.new_subgroups_by_enumeration(members.tolist())
        for what, answer in {"group": group, "rank": distributed.get_rank(group), "world_size": group.size()}.items():
            setattr(self, f"get_{kind}_parallel_{what}", lambda answer=answer: answer)
        return group


class TensorParallelGroups(_Groups):
    def __init__(self, size: int) -> None:
        grid = torch.arange(distributed.get_world_size()).view(-1, size)
        self.model_group = self.offer("model", grid)
        self.offer("data", grid.T)
        self.get_tensor_model_parallel_world_size = lambda: size


class SequenceParallelGroups(_Groups):
    """All ranks share one sequence."""

    def __init__(self) -> None:
        everyone = torch.arange(distributed.get_world_size())[None]
        for kind in ("sequence", "sequence_data"):
            self.offer(kind, everyone)
        for kind in ("model", "data"):
            self.offer(kind, everyone.T)


class _AllReduce(torch.autograd.Function):
    """Sums either the value or its gradient over the group."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, group: ProcessGroup, sum_value: bool) -> torch.Tensor:
        context.group = None if sum_value else group
        return _summed(x, group if sum_value else None)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _summed(gradient, context.group), None, None


def _summed(tensor: torch.Tensor, group: ProcessGroup | None) -> torch.Tensor:
    tensor = tensor.clone()
    if group is not None:
        distributed.all_reduce(tensor, group=group)
    return tensor


class _OneBranch(nn.Module):
    def __init__(self, whole: model.Branches, group: ProcessGroup) -> None:
        super().__init__()
        self.group, self.branch = group, whole.branches[distributed.get_rank(group)]
        for param in self.branch.parameters():
            vars(param).update(model_parallel=True, tensor_model_parallel=True)  # Megatron marks them in this way.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (
            _AllReduce.apply(self.branch(_AllReduce.apply(x, self.group, False)), self.group, True) / self.group.size()
        )


class _OwnExperts(nn.Module):
    def __init__(self, whole: model.Mixture, size: int) -> None:
        from deepspeed.moe.layer import MoE

        super().__init__()
        torch._dynamo.config.disable = True  # Newer releases compile the router, which takes longer than the trial.
        room = dict(capacity_factor=model.EXPERTS, min_capacity=MICRO_BATCH, use_rts=False)
        self.moe = MoE(model.WIDTH, model.Block(), model.EXPERTS, ep_size=size, **room)
        layer, count = self.moe.deepspeed_moe, model.EXPERTS // size
        layer.gate.wg.weight = whole.gate.weight
        own = whole.experts[distributed.get_rank() % size * count :]
        for slot, expert in zip(layer.experts.deepspeed_experts, own):
            for name, param in expert.named_parameters():
                vars(param).update(vars(getattr(slot, name)))  # This copies DeepSpeed's marks of an expert.
                setattr(slot, name, param)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.moe(x)[0]


def _as_pipeline(case: Case, whole: model.Model, names: dict[nn.Parameter, str]) -> nn.Module:
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    tied = (whole.early, whole.late) if case.tied else ()
    layers = [TiedLayerSpec("tied", model.Block, bias=False) if each in tied else each for each in whole.children()]
    stage = PipelineModule(layers, num_stages=case.pipeline, loss_fn=model.error, partition_method="uniform")
    for copy in stage.tied_modules.values():
        copy.weight.data = whole.early.weight.data
        copy.requires_grad_(whole.early.weight.requires_grad)
        names[copy.weight] = "early.weight"
    return stage


def share_of(case: Case, whole: model.Model) -> tuple[nn.Module, dict[str, nn.Parameter], Any]:
    """Returns the module for DeepSpeed, its parameters by their names in the whole model, and the `mpu` object."""
    names = {param: name for name, param in whole.named_parameters()}
    mpu = TensorParallelGroups(case.tensor_parallel) if case.tensor_parallel else None
    if mpu is not None and isinstance(whole.sliced, model.Branches):
        whole.sliced = _OneBranch(whole.sliced, mpu.model_group)
    if case.experts and isinstance(whole.mixture, model.Mixture):
        whole.mixture = _OwnExperts(whole.mixture, case.experts)
    module = _as_pipeline(case, whole, names) if case.pipeline else whole
    return module, {names[param]: param for param in module.parameters()}, mpu
