"""Scenarios for the gradients that a step has, their norm, and the weights that it moves.

large-partition has none, as its kernel needs a GPU. tests/end_to_end/test_gpu.py proves it.
"""

import functools
from dataclasses import replace
from math import inf, nan
from typing import Any

from ...utils.lazy import torch
from ..replay import probe
from ..replay.case import Case, InjectedFault
from ..replay.closed_form import Measured, run_closed_form, sparse
from .scenario import CLIP, FAMILIES, Scenario, measured, on_family


def gradient_set_by_script(case: Case) -> Measured:
    """After the last backward, the script sets the gradient of a layer that this backward has not reached."""
    from deepspeed.utils import safe_set_local_grad

    engine = probe.build(case, model := probe.make_model((10,), (10,)))
    probe.train(engine, [1.0, 8.0])
    engine.backward(engine([1.0]))
    safe_set_local_grad(model.layers[1].weight, torch.full((5,), 0.125, device=engine.device))
    engine.step()
    return engine, -probe.read(engine), torch.tensor([1.0, 0.125]).repeat_interleave(10), case.tolerance


def edited_gradient(case: Case) -> Measured:
    """The first micro-batch's gradient is replaced by a small one."""
    from deepspeed.utils import safe_set_local_grad

    engine = probe.build(case, model := probe.make_model((10,)))
    for micro in range(case.accumulation):
        engine.backward(engine([0.0 if micro else 8.0]))
        if not micro:
            safe_set_local_grad(model.layers[0].weight, torch.full((5,), 0.125, device=engine.device))
        engine.step()
    return engine, -probe.read(engine), torch.full((10,), 0.125), case.tolerance


def whole_gradient_set(case: Case) -> Measured:
    """The script replaces a gradient that would be clipped with one that is not."""
    from deepspeed.utils import safe_set_full_grad

    engine = probe.build(case, model := probe.make_model((10,), (10,)))
    engine.backward(engine([8.0]))
    for layer in model.layers:
        safe_set_full_grad(layer.weight, torch.full((10,), 0.125, device=engine.device))
    engine.step()
    return engine, -probe.read(engine), torch.full((20,), 0.125), case.tolerance


def gradient_tripled(case: Case) -> Measured:
    """The ranks have different gradients, and the middle layer lies in both partitions."""
    from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

    engine = probe.build(case, model := probe.make_model((8,), (8,), (8,)))
    engine.backward(engine([2.0 * probe.rank()] * 3))
    for layer in model.layers:
        safe_set_full_grad(layer.weight, 3 * safe_get_full_grad(layer.weight))
    engine.step()
    return engine, -probe.read(engine), torch.full((24,), 3.0), case.tolerance


def unused_and_tripled(case: Case) -> Measured:
    """The second step leaves the last layer out, and scales whatever gradients it reads."""
    from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

    engine = probe.build(case, model := probe.make_model((8,), (8,)))
    probe.train(engine, [1.0, 1.0])
    engine.backward(engine([2.0]))
    for layer in model.layers:
        safe_set_full_grad(layer.weight, 3 * safe_get_full_grad(layer.weight))
    engine.step()
    return engine, -probe.read(engine), torch.tensor([7.0, 1.0]).repeat_interleave(8), case.tolerance


def written_through_data(case: Case) -> Measured:
    """One weight is clamped in place, and the other gets a new tensor."""
    engine = probe.build(case, model := probe.make_model((6,), (6,)))
    probe.train(engine, [-8.0, -8.0])
    first, second = (layer.weight for layer in model.layers)
    first.data.clamp_(max=2)
    probe.train(engine, [0.5, 0.5])
    second.data = second.data.clamp(max=4)
    probe.train(engine, [0.5, 0.5])
    return engine, probe.read(engine), torch.tensor([1.0, 3.5]).repeat_interleave(6), case.tolerance


_OFFLOAD = Case(stage=3, offload=True)
_UNMANAGED = {"managed_gradient_accumulation": False}
_ACCUMULATING = replace(_OFFLOAD, accumulation=2)
_DRIFTING: dict[str, Any] = {"optimizer": "momentum", "weight_decay": 0.1, "clip": CLIP}
_FROZEN_LATER = {"frozen_later": ("middle", "head"), **_DRIFTING}
_ADAM: dict[str, Any] = {"optimizer": "adam", "weight_decay": 0.1}
_THAWED = {"frozen_later": ("middle", "head"), **_ADAM}
_UNUSED = {"unused": "step", **_ADAM}
# With these frozen, the experts make up the norm.
_DENSE_LAYERS = ("stem", "early", "optional", "middle", "late", "head")
_WITHOUT_ZERO = ("plain", "fused", "unfused")
_SPARSE = functools.partial(run_closed_form, sparse)
_NAN_ON_ONE_RANK = replace(FAMILIES["bf16-optimizer"], unused="rank", fault=InjectedFault(nan, param="optional.weight"))
# Stock measures the experts' weights instead of their gradients. At the usual loss scale, the two are about equal.
_LOW_SCALE = {"fp16": {"enabled": True, "initial_scale_power": 4}}

SCENARIOS = [
    *(on_family("weight-edits", family, edit_at=1, steps=2) for family in ("zero2", "zero3", "fused")),
    *(
        measured("weight-edits", f"{family}-data", written_through_data, FAMILIES[family])
        for family in ("bf16-optimizer", "zero2", "zero3")
    ),
    on_family("zero2-accumulation", "zero2", accumulation=3),
    on_family("zero2-accumulation", "zero2", "repeated", accumulation=2, boundaries="repeated"),
    on_family("offload-accumulation", "zero2-offload", accumulation=3),
    on_family("offload-accumulation", "zero2-offload", "unconfigured", accumulation=2, boundaries="unconfigured"),
    on_family("offload-accumulation", "zero2-offload", "repeated", accumulation=2, boundaries="repeated"),
    on_family("offload-accumulation", "zero2-offload", "last-unused", accumulation=2, unused="last_micro"),
    measured("stale-gradients", "set-by-script", gradient_set_by_script, _ACCUMULATING, ">=0.15.3"),
    on_family("stale-gradients", "zero2-offload", unused="step", fault=InjectedFault(nan, param="optional.weight")),
    on_family("stale-gradients", "zero3", unused="step"),
    on_family("stale-gradients", "zero3", "first-unused", accumulation=2, unused="first_micro"),
    on_family("stale-gradients", "zero3-offload", "last-unused", accumulation=2, unused="last_micro"),
    on_family("bf16-norm-ranks", "bf16-optimizer", unused="rank", clip=CLIP),
    Scenario("bf16-norm-ranks", "bf16-optimizer-nan", _NAN_ON_ONE_RANK, hangs_stock=True),
    *(on_family("frozen-params", family, "later", **_FROZEN_LATER) for family in FAMILIES),
    *(on_family("frozen-params", family, "before", frozen=("middle",), **_DRIFTING) for family in ("fused", "unfused")),
    *(
        on_family("frozen-params", family, "group", frozen=("middle",), frozen_group=True, groups=2, **_DRIFTING)
        for family in ("fused", "bf16-optimizer", "zero2", "zero3")
    ),
    *(
        on_family("frozen-params", family, "mid-step", accumulation=2, frozen_during="last_micro", **_FROZEN_LATER)
        for family in ("plain", "unfused", "zero2", "zero3")
    ),
    on_family("frozen-params", "zero2", "after-backward", frozen_during="after_backward", **_FROZEN_LATER),
    *(on_family("frozen-params", family, "thawed", **_THAWED) for family in ("fused", "zero2", "zero3")),
    *(on_family("unused-params", family, **_UNUSED) for family in FAMILIES),
    on_family("unused-params", "zero2", "resumed", resume_at=2, **_UNUSED),
    Scenario("unused-params", "routed", Case(stage=2, routed=True, **_ADAM), hangs_stock=True),
    measured("local-gradient-norm", "offload", edited_gradient, replace(_OFFLOAD, clip=1.0), ">=0.15.3"),
    measured("local-gradient-norm", "zero2", whole_gradient_set, Case(stage=2, offload=True, clip=1.0), ">=0.15.3"),
    measured("bf16-set-gradient", "tripled", gradient_tripled, FAMILIES["bf16-optimizer"], ">=0.15.3"),
    measured("stale-gradients", "read-by-script", unused_and_tripled, Case(stage=3), ">=0.15.3"),
    measured(
        "early-gradient-edit", "unmanaged-offload", unused_and_tripled, replace(_OFFLOAD, config=_UNMANAGED), ">=0.19.5"
    ),
    measured("early-gradient-edit", "unmanaged", unused_and_tripled, Case(stage=3, config=_UNMANAGED), ">=0.19.5"),
    measured("unmanaged-edit", "zero2", gradient_tripled, Case(2, offload=True, config=_UNMANAGED), ">=0.19.5"),
    measured("early-gradient-edit", "offload", edited_gradient, _ACCUMULATING, ">=0.15.3"),
    *(on_family("post-clip-norm", family, check_norm=True, clip=CLIP, groups=2) for family in FAMILIES),
    on_family("post-clip-norm", "plain", "unclipped", check_norm=True),
    on_family("post-clip-norm", "zero1", "skipped", check_norm=True, fault=InjectedFault(inf)),
    on_family("moe-norm", "plain", proves="plain or fused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    on_family("moe-norm", "unfused", proves="unfused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    on_family("moe-norm", "fused", "experts-only", proves="plain or fused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    on_family("moe-norm", "fused", proves="plain or fused", experts=2, clip=CLIP, config=_LOW_SCALE),
    *(
        on_family("model-parallel-norm", each, "pipeline", proves=each, pipeline=2, tied=True, clip=CLIP)
        for each in _WITHOUT_ZERO
    ),
    *(
        on_family("model-parallel-norm", each, "tensor", proves=each, tensor_parallel=2, clip=CLIP)
        for each in _WITHOUT_ZERO[1:]
    ),
    on_family("fp32-clip", "plain", "large", clip=CLIP),
    on_family("fp32-clip", "plain", "small", clip=10.0),
    Scenario("sparse-gradients", "plain", Case(clip=0.1), runner=_SPARSE, proves="plain"),
    Scenario("sparse-gradients", "unfused", Case(precision="fp16", clip=0.1), runner=_SPARSE, proves="unfused"),
]
