"""The smallest transformer that DeepSpeed's AutoTP splits."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ...utils.lazy import torch
from ...utils.types import Tensor

_WIDTH, _HEAD = 8, 2


def make_model(with_norm: bool = True) -> Any:
    """AutoTP recognises a transformer by the names of its layers, so these must stay."""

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


def inputs() -> Tensor:
    return torch.linspace(-1, 2, 3 * _WIDTH).view(1, 3, _WIDTH).square()
