"""Scenarios for DeepSpeed's own layers and losses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from ...compat.hooks.call import positional_names
from ...utils.lazy import torch
from ...utils.types import Module, Tensor
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured


def _tiled_step(case: Case, loss_of: Callable[[Module, Tensor, bool], Tensor]) -> Measured:
    """`loss_of(head, x, tiled)` must give the same loss whether it is tiled or not."""

    class Model(torch.nn.Module):
        def __init__(self, tiled: bool) -> None:
            super().__init__()
            torch.manual_seed(0)
            self.tiled, self.stem, self.head = tiled, torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)

        def forward(self, x: Tensor) -> Tensor:
            return loss_of(self.head, self.stem(x), self.tiled) * 1

    def flat(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([each.detach().flatten().cpu() for each in tensors])

    rows = case.deepspeed_config()["train_micro_batch_size_per_gpu"]
    plain, engine, x = Model(False), probe.build(case, model := Model(True)), torch.randn(rows, 4, 3)
    gradients = torch.autograd.grad(plain(x), list(plain.parameters()))
    for _ in range(case.accumulation):
        engine.backward(engine(x.to(engine.device)))
        engine.step()
    update = flat(plain.parameters()) - flat(model.parameters())
    return engine, update, flat(gradients), case.tolerance


def tiled_loss(case: Case) -> Measured:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

    def of_tile(head: Module, x: Tensor, labels: Tensor | None) -> Tensor:
        return head(x).square().mean()

    def loss_of(head: Module, x: Tensor, tiled: bool) -> Tensor:
        arguments = (of_tile, head, x, x.new_zeros(x.shape[:2]), None, 2, list(head.parameters()), "mean")
        return TiledFusedLogitsLoss.apply(*arguments) if tiled else of_tile(head, x, None)

    return _tiled_step(case, loss_of)


def tiled_layer(case: Case) -> Measured:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

    def layer(head: Module, x: Tensor) -> Tensor:
        return head(x).tanh()

    def loss_of(head: Module, x: Tensor, tiled: bool) -> Tensor:
        output = TiledMLP.apply(layer, head, x, 2, list(head.parameters())) if tiled else layer(head, x)
        return output.square().mean()

    return _tiled_step(case, loss_of)


def attention(case: Case, batch_first: bool = False) -> Measured:
    """A running sum along the sequence stands in for the attention. Each rank holds half of the tokens."""
    from deepspeed.sequence.layer import DistributedAttention

    along, rows = int(batch_first), case.deepspeed_config()["train_micro_batch_size_per_gpu"]
    whole = torch.arange(rows * 32.0).view((rows, 4, 4, 2) if along else (4, rows, 4, 2))
    model = probe.make_model((10,))
    model.attention = DistributedAttention(lambda q, k, v: q.cumsum(along), torch.distributed.group.WORLD, 2, along)
    engine = probe.build(case, model)
    own = whole.chunk(2, along)[probe.rank()].contiguous().to(engine.device)
    batch_dimension = [1 - along] * ("batch_dim_idx" in positional_names(DistributedAttention.forward))
    output = model.attention(own, own, own, *batch_dimension)
    return engine, output.flatten().cpu(), whole.cumsum(along).chunk(2, along)[probe.rank()].flatten(), case.tolerance


def routed_tokens(case: Case) -> Measured:
    """Every logit is negative. There is room for all tokens, so each must reach three experts."""
    from deepspeed.moe.layer import MoE

    layer = MoE(4, torch.nn.Linear(4, 4), num_experts=4, k=3, capacity_factor=1.0, min_capacity=0, use_rts=False)
    gate = layer.deepspeed_moe.gate
    gate.wg.weight.data = -1 - 8 * torch.eye(4)
    engine = probe.build(case, torch.nn.Sequential(layer))
    dispatched = gate(torch.eye(4, device=engine.device).repeat(2, 1))[2]
    return engine, dispatched.flatten(1).sum(1).float().cpu(), torch.full((8,), 3.0), 0.0


_BATCH_FIRST = functools.partial(attention, batch_first=True)
_SINGLE = {"train_micro_batch_size_per_gpu": 1}

SCENARIOS = [
    measured("tiled-loss", "accumulation", tiled_loss, Case(stage=1, accumulation=4, config=_SINGLE), ">=0.17.4"),
    measured("tiled-batch", "plain", tiled_layer, Case(), ">=0.17.0"),
    measured("tiled-zero2", "zero2", tiled_layer, Case(stage=2, config=_SINGLE), ">=0.17.0"),
    measured("sequence-exchange", "batches", attention, Case(), "<0.16"),
    measured("sequence-exchange", "batch-first", _BATCH_FIRST, Case(config=_SINGLE), "<0.16", "batch first"),
    measured("top-k-capacity", "plain", routed_tokens, Case(), ">=0.15.0"),
]
