"""Scenarios for head-norms."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ...compat.lazy import torch
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured

_WIDTH, _HEAD = 8, 2


def make_model() -> Any:
    """With the names by which AutoTP knows a transformer."""

    class Attention(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.q_proj, self.o_proj = (torch.nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(2))
            self.q_norm = torch.nn.LayerNorm(_HEAD, eps=1.0)

        def forward(self, x: Any) -> Any:
            return self.o_proj(self.q_norm(self.q_proj(x).unflatten(-1, (-1, _HEAD))).flatten(-2))

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.self_attn = Attention()

    class TinyModel(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = torch.nn.ModuleList([Block()])
            self.config = SimpleNamespace(num_attention_heads=_WIDTH // _HEAD, hidden_size=_WIDTH, model_type="tiny")

        def forward(self, x: Any) -> Any:
            return self.layers[0].self_attn(x).square().sum()

    torch.manual_seed(0)
    return TinyModel()


def tensor_parallel_step(case: Case) -> Measured:
    import deepspeed

    plain, model, x = make_model(), make_model(), torch.linspace(-1, 2, 3 * _WIDTH).view(1, 3, _WIDTH)
    plain(x).backward()
    model = deepspeed.tp_model_init(model, tp_size=2, dtype=torch.float32)
    engine = probe.build(case, model)
    engine.backward(engine(x.to(engine.device)))
    engine.step()
    update = 1 - model.layers[0].self_attn.q_norm.weight.detach().cpu()
    return engine, update, plain.layers[0].self_attn.q_norm.weight.grad, case.tolerance


_CASE = Case(config={"tensor_parallel": {"autotp_size": 2}})

SCENARIOS = [measured("head-norms", "autotp", tensor_parallel_step, _CASE, ">=0.16.4", fresh_ranks=True)]
