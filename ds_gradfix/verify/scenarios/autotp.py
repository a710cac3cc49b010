"""Scenarios for AutoTP, on the smallest transformer that it splits."""

from types import SimpleNamespace
from typing import Any

from ...utils.lazy import accelerator, torch
from ...utils.types import Tensor
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured

_WIDTH, _HEAD = 8, 2


def _transformer(with_norm: bool = True) -> Any:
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


_SPLIT = {"tensor_parallel": {"autotp_size": 2}}
_ZERO3 = Case(stage=3, config={**_SPLIT, "optimizer": {"type": "SGD", "params": {"lr": 1}}})

SCENARIOS = [
    measured("head-norms", "autotp", tensor_parallel_step, Case(config=_SPLIT), ">=0.16.4", fresh_ranks=True),
    measured("autotp-norm", "zero-init", norm_under_autotp, _ZERO3, ">=0.19.4", fresh_ranks=True),
]
