"""Scenarios for DeepSpeed's own layers and losses, and for those that AutoTP splits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from ...compat.hooks.call import positional_names
from ...utils.lazy import accelerator, torch
from ...utils.types import Module, Tensor
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured

_WIDTH, _HEAD = 8, 2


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


def tiled_mean(case: Case) -> Measured:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import sequence_tiled_compute

    def loss_of(head: Module, x: Tensor, tiled: bool) -> Tensor:
        def of_tile(x: Tensor) -> Tensor:
            return head(x).square().mean()

        arguments = (of_tile, 4, 2, {"x": x}, dict[str, object](), "x", list(head.parameters()), 0, "mean")
        return sequence_tiled_compute(*arguments) if tiled else of_tile(x)

    return _tiled_step(case, loss_of)


def tiled_labels(case: Case) -> Measured:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledLoss

    def of_tile(logits: Tensor, shift_labels: Tensor, **others: object) -> Tensor:
        return torch.nn.functional.cross_entropy(logits[0], shift_labels[0])

    def loss_of(head: Module, x: Tensor, tiled: bool) -> Tensor:
        labels = torch.tensor([[-100, 0, 1, 2]], device=x.device)
        return TiledLoss.apply(of_tile, head(x), 3, labels, 2) if tiled else of_tile(head(x), labels)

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


def _transformer(with_norm: bool = True) -> Any:
    """The smallest that AutoTP splits. It recognises one by the names of its layers, so these must stay."""

    class Attention(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.q_proj, self.o_proj = (torch.nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(2))
            self.q_norm = torch.nn.LayerNorm(_HEAD, eps=1.0) if with_norm else torch.nn.Identity()

        def forward(self, x: Tensor) -> Tensor:
            return self.o_proj(self.q_norm(self.q_proj(x).unflatten(-1, (-1, _HEAD))).flatten(-2))

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.self_attn = Attention()

    class TinyModel(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = torch.nn.LayerNorm(_WIDTH)
            self.layers = torch.nn.ModuleList([Block()])
            self.config = SimpleNamespace(num_attention_heads=_WIDTH // _HEAD, hidden_size=_WIDTH, model_type="tiny")

        def forward(self, x: Tensor) -> Tensor:
            return self.get_submodule("layers.0.self_attn")(self.stem(x)).square().sum()

    torch.manual_seed(0)
    return TinyModel()


def _inputs() -> Tensor:
    return torch.linspace(-1, 2, 3 * _WIDTH).view(1, 3, _WIDTH).square()


def tensor_parallel_step(case: Case) -> Measured:
    import deepspeed

    plain, model, x = _transformer(), _transformer(), _inputs()
    plain(x).backward()
    if accelerator().device_name() == "cpu":  # Older releases use the rank's number as a device.
        accelerator().current_device = lambda: "cpu"
    model = deepspeed.tp_model_init(model, tp_size=2, dtype=torch.float32)
    engine = probe.build(case, model)
    engine.backward(engine(x.to(engine.device)))
    engine.step()
    update = 1 - model.layers[0].self_attn.q_norm.weight.detach().cpu()
    return engine, update, plain.layers[0].self_attn.q_norm.weight.grad, case.tolerance


def norm_under_autotp(case: Case) -> Measured:
    import deepspeed

    plain = _transformer(with_norm=False)
    with deepspeed.zero.Init(config_dict_or_path=Case(stage=3).deepspeed_config(), dtype=torch.float32):
        model = _transformer(with_norm=False)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(plain.state_dict())
    model.config.base_model_tp_plan = {"layers.*.self_attn.q_proj": "colwise", "layers.*.self_attn.o_proj": "rowwise"}
    engine = probe.build(case, model, model_parameters=None)
    engine.backward(engine(_inputs().to(engine.device)))
    engine.step()
    plain(_inputs()).backward()
    wanted = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    return engine, torch.tensor(float(engine.get_global_grad_norm())), wanted, case.tolerance


_BATCH_FIRST = functools.partial(attention, batch_first=True)
_SINGLE = {"train_micro_batch_size_per_gpu": 1}
_SPLIT = {"tensor_parallel": {"autotp_size": 2}}
_ZERO3 = Case(stage=3, clip=100.0, config={**_SPLIT, "optimizer": {"type": "SGD", "params": {"lr": 1}}})

SCENARIOS = [
    measured("tiled-loss", "accumulation", tiled_loss, Case(stage=1, accumulation=4, config=_SINGLE), ">=0.17.4"),
    measured("tiled-batch", "plain", tiled_layer, Case(), ">=0.17.0"),
    measured("tiled-mean", "plain", tiled_mean, Case(config=_SINGLE), ">=0.17.0"),
    measured("tiled-labels", "masked", tiled_labels, Case(config=_SINGLE), ">=0.17.0,<=0.19.7"),
    measured("routed-experts", "tiled", tiled_layer, Case(stage=2, config=_SINGLE), ">=0.17.0"),
    measured("sequence-exchange", "batches", attention, Case(), "<0.16"),
    measured("sequence-exchange", "batch-first", _BATCH_FIRST, Case(config=_SINGLE), "<0.16"),
    measured("top-k-capacity", "plain", routed_tokens, Case(), ">=0.15.0"),
    measured("head-norms", "autotp", tensor_parallel_step, Case(config=_SPLIT), ">=0.16.4", fresh_ranks=True),
    measured("autotp-norm", "zero-init", norm_under_autotp, _ZERO3, ">=0.19.4", fresh_ranks=True),
]
