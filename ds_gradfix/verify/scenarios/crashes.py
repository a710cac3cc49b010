"""Scripts that train in plain PyTorch, and that crash or hang on stock DeepSpeed. Also the defects of CPU ranks."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ...utils.lazy import torch
from ...utils.types import Module, Tensor
from ..frameworks.job import FrameworkJob
from ..harness.cpu import without_cpu_repairs
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import Scenario, measured, under_framework


def empty_groups(case: Case) -> Measured:
    """The first and the third group are empty. The scheduler is the script's own, which the engine never sees."""
    model = probe.make_model((4,), (4,))
    first, second = probe.one_group_each(model)
    optimizer = torch.optim.SGD([{"params": []}, first, {"params": []}, second], lr=0.001)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step)
    engine = probe.build(case, model, optimizer)
    for _ in range(3):
        probe.train(engine, [1.0, 1.0])
        scheduler.step()
    return engine, -probe.read(engine), torch.tensor([6.0] * 4 + [3.0] * 4), case.tolerance


def ddp_style_accumulation(case: Case) -> Measured:
    """Only no_sync() tells of the accumulation: the config has none, and the script sets no boundary."""
    engine = probe.build(case, probe.make_model((4,), (100,)))
    for _ in range(2):
        for micro in range(3):
            with engine.no_sync() if micro < 2 else nullcontext():
                engine.backward(engine([10.0**micro * (1 + 2 * probe.rank())] * 2))
        engine.step()
    return engine, -probe.read(engine), torch.full((104,), 444.0), case.tolerance


def _checkpointed(case: Case, checkpoint: Any) -> Measured:
    """Takes the input's gradient through two frozen norms, which save their weights themselves."""

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            torch.manual_seed(0)
            norms = [torch.nn.LayerNorm(16).requires_grad_(False) for _ in range(2)]
            self.block = torch.nn.Sequential(*norms, torch.nn.Linear(16, 16))

        def forward(self, x: Tensor, call: Any) -> Tensor:
            return call(self.block, x).square().sum()

    plain, engine = Model(), probe.build(case, Model())
    wanted = torch.randn(2, 16, requires_grad=True)
    inputs = wanted.detach().to(engine.device).requires_grad_()
    plain(wanted, lambda block, x: block(x)).backward()
    engine.backward(engine(inputs, checkpoint))
    assert inputs.grad is not None and wanted.grad is not None
    return engine, inputs.grad.cpu(), wanted.grad, case.tolerance


def torch_checkpoint(case: Case) -> Measured:
    from torch.utils.checkpoint import checkpoint

    return _checkpointed(case, functools.partial(checkpoint, use_reentrant=False))


def deepspeed_checkpoint(case: Case) -> Measured:
    import deepspeed

    with without_cpu_repairs():
        return _checkpointed(case, deepspeed.checkpointing.checkpoint)


def _partitioned(case: Case, model: Module) -> list[Tensor]:
    import deepspeed

    deepspeed.zero.Init(module=model, config_dict_or_path=case.deepspeed_config())
    return list(model.parameters())


def gather_two_dtypes(case: Case) -> Measured:
    from deepspeed.runtime.zero import GatheredParameters

    model = probe.make_model((4,), (4,), (4,), value=3.0)
    model.layers[1].bfloat16()
    with GatheredParameters(_partitioned(case, model)):
        return None, model().detach().cpu(), torch.full((12,), 3.0), 0.0


def gather_large_then_small(case: Case) -> Measured:
    """The small weight overtakes the large one, whose last element is read at once. One late gather of 8 is enough."""
    from deepspeed.runtime.zero import GatheredParameters

    params, seen = _partitioned(case, probe.make_model((2**23,), (2,), value=3.0)), []
    for _ in range(8):
        with without_cpu_repairs(), GatheredParameters(params):
            seen.append(float(params[0].data[-1]))
    return None, torch.tensor(seen), torch.full((8,), 3.0), 0.0


def skip_a_prefetched_layer(case: Case) -> Measured:
    """An evaluation leaves out the last layer, once ZeRO-3 has learnt to prefetch it."""
    engine = probe.build(case, probe.make_model((20,), (20,)))
    for step in range(5):
        with torch.no_grad():
            engine.eval()
            engine([1.0, 1.0] if step != 3 else [1.0])
            engine.train()
        probe.train(engine, [1.0, 2.0])
    return engine, -probe.read(engine), torch.tensor([5.0] * 20 + [10.0] * 20), case.tolerance


def in_evaluation_mode(case: Case) -> Measured:
    """Three evaluations come first, so that ZeRO-3 prefetches. Then ever more of the model trains in that mode."""
    engine = probe.build(case, probe.make_model((20,), (20,)))
    for step in range(6):
        engine.eval()
        with torch.no_grad():
            for _ in range(3):
                engine([1.0, 1.0])
        engine.module.layers[1].train(step < 3)
        probe.train(engine, [1.0, 2.0])
    return engine, -probe.read(engine), torch.tensor([6.0] * 20 + [12.0] * 20), case.tolerance


def through_a_forwarding_wrapper(case: Case) -> Measured:
    """Takes the input's gradient through a wrapper that has a weight, and gets unknown attributes from its layer."""

    class Scaled(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.scale = torch.nn.Linear(16, 16), torch.nn.Parameter(torch.randn(16))

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(super().__getattr__("layer"), name)

        def forward(self, x: Tensor) -> Tensor:
            return self.layer(x) * self.scale

    plain, engine = Scaled(), probe.build(case, torch.nn.Sequential(Scaled()))
    wanted = torch.randn(2, 16, requires_grad=True)
    inputs = wanted.detach().to(engine.device).requires_grad_()
    plain(wanted).square().sum().backward()
    engine.backward(engine(inputs).square().sum())
    assert inputs.grad is not None and wanted.grad is not None
    return engine, inputs.grad.cpu(), wanted.grad, case.tolerance


def average_over_ranks(case: Case) -> Measured:
    with without_cpu_repairs():
        engine = probe.build(case, probe.make_model((4,), (4,)))
        probe.train(engine, [1.0 + 2 * probe.rank()] * 2)
    return engine, -probe.read(engine), torch.full((8,), 2.0), case.tolerance


_ZERO2, _ZERO3 = Case(stage=2), Case(stage=3)
_RELEASING = replace(_ZERO3, zero={"stage3_max_reuse_distance": 0})
_SKIPPING = FrameworkJob(stage=3, skips_experts=True, accumulation=1, micro_batches=4)

SCENARIOS = [
    measured("empty-group", "own-scheduler", empty_groups, _ZERO2),
    under_framework("empty-group", "lora", FrameworkJob(lora=True, only_adapters=True, micro_batches=6, resume_at=1)),
    measured("frozen-recompute", "norms", torch_checkpoint, _RELEASING),
    Scenario("no-sync", "boundaries", replace(_ZERO2, accumulation=2, boundaries="no_sync"), (">=0.16.0",)),
    measured("no-sync", "zero2", ddp_style_accumulation, _ZERO2, ">=0.16.0"),
    measured("no-sync", "zero2-offload", ddp_style_accumulation, replace(_ZERO2, offload=True), ">=0.16.0"),
    measured("no-sync", "zero3", ddp_style_accumulation, _ZERO3, ">=0.16.0"),
    measured("gather-dtypes", "no-engine", gather_two_dtypes, _ZERO3, fresh_ranks=True),
    measured("gloo-gather", "no-engine", gather_large_then_small, _ZERO3, fresh_ranks=True),
    measured("inflight-params", "evaluation", skip_a_prefetched_layer, _RELEASING),
    measured("eval-mode", "evaluations", in_evaluation_mode, _RELEASING),
    measured("forwarding-wrappers", "own-weight", through_a_forwarding_wrapper, _RELEASING),
    Scenario("skipped-experts", "trainer", _ZERO3, hangs_stock=True, job=_SKIPPING),
    measured("cpu-reduction", "zero2", average_over_ranks, replace(_ZERO2, zero={"contiguous_gradients": False})),
    measured("cpu-flat-buffer", "zero2", average_over_ranks, _ZERO2),
    measured("cpu-checkpointing", "no-zero", deepspeed_checkpoint, Case(), fresh_ranks=True),
]
