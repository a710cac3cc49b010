"""Scenarios for half precision and autocast, with their loss scale and their skipped steps."""

from dataclasses import replace
from math import inf, nan
from types import FunctionType

from ...utils.lazy import torch
from ...utils.shadow import shadowed
from ...utils.types import Tensor
from ..replay import probe
from ..replay.case import Case, InjectedFault
from ..replay.closed_form import Measured
from .scenario import CLIP, FAMILIES, Scenario, measured, on_family


def small_terms(case: Case) -> Measured:
    """In bf16, a term of 1/512 is lost beside one of 1. The last micro-batch cancels the large one."""
    engine = probe.build(case, probe.make_model((10,)))
    probe.train(engine, [4.0], [1 / 128], [1 / 128], [-4.0])
    return engine, -probe.read(engine), torch.full((10,), 1 / 256), case.tolerance


def cancelling_ranks(case: Case) -> Measured:
    """Each rank in turn has the small term, which bf16 loses beside either of the others'."""
    engine = probe.build(case, probe.make_model((12,)))
    probe.train(engine, [torch.tensor([3072.0, 3.0, -3072.0]).roll(probe.rank()).repeat(4)])
    return engine, -probe.read(engine), torch.ones(12), case.tolerance


def tiny_gradient(case: Case) -> Measured:
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    engine = probe.build(case, layer)
    engine.backward(engine(torch.ones(1, 1, device=engine.device)).float().sum() * 2**-26)
    engine.step()
    return engine, -layer.weight.detach().cpu(), torch.full((1, 1), 2**-26), case.tolerance


def _frequencies() -> Tensor:
    inv_freq = 10000 ** -(torch.arange(16, dtype=torch.float32) / 16)
    return inv_freq  # The patch knows RoPE's code by this name.


def rotary_module(case: Case) -> Measured:
    """`verify` works without transformers, so the module and its function only claim to be from there."""
    import deepspeed

    home = "transformers.models.tiny"
    compute = FunctionType(_frequencies.__code__, {"__name__": home, "torch": torch})
    with deepspeed.zero.Init(config_dict_or_path=case.deepspeed_config(), enabled=case.stage == 3):
        model = probe.make_model((4,))
        model.rotary = type("RotaryEmbedding", (torch.nn.Module,), {"__module__": home})()
        model.rotary.register_buffer("inv_freq", compute(), persistent=False)
    return probe.build(case, model), model.rotary.inv_freq.float().cpu(), _frequencies(), 1e-6


def listed_buffer(case: Case) -> Measured:
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=case.deepspeed_config()):
        model = probe.make_model((10,))
        model.layers[0].register_buffer("router_bias", torch.zeros(4))
        model._keep_in_fp32_modules_strict = ["router_bias"]
    engine, wanted = probe.build(case, model), torch.linspace(1, 1.001, 4)
    return engine, model.layers[0].router_bias.copy_(wanted).float().cpu(), wanted, 0.0


def fp8_storage(case: Case) -> Measured:
    model = probe.make_model((10,))
    model.stored = torch.nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
    with shadowed(torch.distributed, broadcast=lambda *args, **kwargs: None):  # gloo has no fp8.
        engine = probe.build(case, model, torch.optim.SGD(model.layers.parameters(), lr=1))
    return engine, torch.tensor(float(model.stored.element_size())), torch.tensor(1.0), 0.0


_TIMERS = {"wall_clock_breakdown": True}
_AUTOCAST = (">=0.17.2",)
# Up to 0.18.1, DeepSpeed raises for a weight that is larger than the bucket and is reduced in another dtype.
_FP16_AUTOCAST = Case(stage=2, autocast="fp16", clip=CLIP, groups=2, zero={"reduce_bucket_size": 100})
_AUTOCAST_OVERFLOW = Case(stage=3, autocast="fp16", clip=CLIP, fault=InjectedFault(inf))
_AFTER_AUTOCAST = Case(stage=2, clip=CLIP, earlier_engine=_FP16_AUTOCAST)
_FUSED_BF16_NAN = Case(precision="bf16", fused=True, fault=InjectedFault(nan), config=_TIMERS)
_UNFUSED_BF16_HUGE = Case(precision="bf16", fault=InjectedFault(1e25))
_BF16_WITHOUT_ZERO = (">=0.17.6",)
_BF16 = Case(stage=2, precision="bf16")
_WIDE_REDUCTION = replace(_BF16, stage=3, ranks=3, communication_dtype="fp32", zero={"reduce_scatter": False})

SCENARIOS = [
    Scenario("autocast-clip", "zero2", _FP16_AUTOCAST, _AUTOCAST, proves="own scaler"),
    Scenario("autocast-clip", "zero3-overflow", _AUTOCAST_OVERFLOW, _AUTOCAST, proves="own scaler"),
    Scenario("autocast-clip", "second-engine", _AFTER_AUTOCAST, _AUTOCAST, proves="leaked scaler"),
    *(
        on_family("nonfinite-skip", each, fault=InjectedFault(nan), clip=CLIP, groups=3, optimizer="adam")
        for each in FAMILIES
    ),
    on_family("nonfinite-skip", "plain", "unclipped-inf", fault=InjectedFault(inf, rank=0)),
    on_family("nonfinite-skip", "plain", "pipeline", fault=InjectedFault(nan), pipeline=2, accumulation=2),
    on_family("nonfinite-skip", "zero2", "huge", fault=InjectedFault(1e25), ranks=3),
    on_family("nonfinite-skip", "zero3", "huge", fault=InjectedFault(1e25, param="stem.bias")),
    on_family("nonfinite-skip", "bf16-optimizer", "zero-gradient", zero_loss_at=1, clip=CLIP),
    Scenario("nonfinite-skip", "fused-bf16", _FUSED_BF16_NAN, _BF16_WITHOUT_ZERO),
    Scenario("nonfinite-skip", "unfused-bf16-huge", _UNFUSED_BF16_HUGE, _BF16_WITHOUT_ZERO),
    *(on_family("scale-growth", family, scale_window=1, steps=4) for family in ("fused", "unfused", "zero1")),
    on_family("scale-growth", "zero3", precision="fp16", scale_window=1, steps=4),
    on_family("fp16-early-return", "fused", fault=InjectedFault(inf), proves="early return"),
    on_family("fp16-early-return", "fused", "timed", fault=InjectedFault(inf), config=_TIMERS, proves="early return"),
    on_family("fp16-early-return", "fused", "static-scale", scale_window=None, proves="no timers"),
    Scenario("bf16-stage0", "unfused", Case(precision="bf16", optimizer="momentum", resume_at=2), _BF16_WITHOUT_ZERO),
    measured("accumulation-dtype", "zero2", small_terms, replace(_BF16, accumulation=4, accumulation_dtype="fp32")),
    measured("communication-dtype", "zero3", cancelling_ranks, _WIDE_REDUCTION),
    measured("autocast-unscaled", "plain", tiny_gradient, Case(autocast="fp16"), ">=0.17.2"),
    measured("fp32-buffers", "rope", rotary_module, _BF16),
    measured("fp32-buffers", "zero-init", rotary_module, replace(_BF16, stage=3), proves="zero init", fresh_ranks=True),
    measured("fp32-list", "zero-init", listed_buffer, replace(_BF16, stage=3), fresh_ranks=True),
    measured("fp8-cast", "zero2", fp8_storage, _BF16),
]
