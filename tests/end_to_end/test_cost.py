"""What a step that is not audited costs, in counts. Times are in benchmarks/."""

import math
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from traceback import walk_stack

import pytest
from helpers import build, on_ranks

import ds_gradfix
from ds_gradfix.compat.hooks import points
from ds_gradfix.compat.optimizers import zero
from ds_gradfix.patches import PATCH_NAMES
from ds_gradfix.runtime.state import state_of
from ds_gradfix.utils.shadow import shadowed
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import CLIP, FAMILIES
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

HOST_SYNCS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__"}
UNDER_ZERO = {
    f"zero{stage}-{precision}{'-offload' if offload else ''}": Case(stage, precision, offload=offload, scale_window=100)
    for stage, offload in [(1, False), (2, False), (2, True), (3, False), (3, True)]
    for precision in ("bf16", "fp16")
}
OVERLAPPED_ZERO1 = Case(1, "fp16", scale_window=100, accumulation=2, zero={"overlap_comm": True})
UNDER_ZERO["zero1-fp16-overlapped"] = OVERLAPPED_ZERO1


@contextmanager
def waits_for_the_gpu(counts):
    """Counts host syncs as CUDA sees them, so a blocking copy to the GPU counts too."""
    import torch

    def count(text, *where):
        if "synchronizing CUDA" in str(text):
            counts["host syncs"] += 1

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = count
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")


def count_step(case, plugin, on_device):
    import torch
    from deepspeed.accelerator import get_accelerator
    from torch.utils._python_dispatch import TorchDispatchMode

    counts = Counter()

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts["host syncs"] += getattr(function, "__name__", "") in HOST_SYNCS
            return function(*args, **kwargs or {})

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            counts["collectives"] += operator.namespace == "c10d"
            if torch.is_tensor(result) and result.numel() > 16 and not operator._schema.returns[0].alias_info:
                counts["elements allocated"] += result.numel()
            return result

    switch_plugin(plugin)
    trainee = build(replace(case, clip=CLIP))
    for step in range(4):
        trainee.step(step)
    reads = waits_for_the_gpu(counts) if on_device else Reads()
    with shadowed(get_accelerator(), synchronize=lambda *args: counts.update(["host syncs"])), reads, Kernels():
        trainee.step(4)
        float(trainee.engine.get_global_grad_norm() or 0)  # Trainer and accelerate do this after every step.
    return counts


def added(case, baseline=None, on_device=False):
    from ds_gradfix.verify.replay import model

    stock, patched = (
        run_ranks(count_step, case, plugin, on_device, ranks=case.ranks, on_device=on_device, reusable=True)[0]
        for plugin in (baseline, {})
    )
    assert min(stock["collectives"], stock["elements allocated"], stock["host syncs"]) > 0
    # In case the step is bad, each micro-batch's inputs and targets are copied.
    stock["elements allocated"] += case.accumulation * model.MICRO_BATCH * (model.INPUTS + model.OUTPUTS + 1)
    return {key: patched[key] - stock[key] for key in patched}


@pytest.mark.long
@pytest.mark.parametrize("name", ["zero1-fp16-overlapped", "zero3-bf16"])
def test_being_ready_for_a_second_run_costs_no_collective_and_no_read(name, on_device):
    more = added(UNDER_ZERO[name], {"disable": "second-run"}, on_device)
    assert more == {"collectives": 0, "host syncs": 0, "elements allocated": 0}


@pytest.mark.long
@pytest.mark.parametrize("name", UNDER_ZERO)
def test_nothing_is_added_under_zero(name, on_device):
    more = added(UNDER_ZERO[name], on_device=on_device)
    assert max(more["collectives"], more["elements allocated"]) <= 0, more
    # A skip is decided on the host, which takes one read of the norm where stock never asks.
    assert more["host syncs"] <= (0 if "fp16" in name else 1)


@pytest.mark.parametrize(("name", "reads"), [("plain", 2), ("fused", 0), ("unfused", 0), ("bf16-optimizer", 1)])
def test_only_reads_of_the_norm_are_added_without_zero(name, reads, release, on_device):
    # Where stock takes no step at all, the baseline has the one patch that makes it take one.
    no_step = name == "fused" and within(release, ">=0.17.6,<=0.18.1")
    more = added(FAMILIES[name], {"disable": set(PATCH_NAMES) - {"fp16-early-return"}} if no_step else None, on_device)
    assert max(more["collectives"], more["elements allocated"]) <= 0
    assert more["host syncs"] <= reads


def count_overflow_step(case, plugin):
    """Counts the operators of a step that overflows: all of them, and those of ZeRO's scan."""
    from torch.utils._python_dispatch import TorchDispatchMode

    counts = Counter()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            counts["all"] += 1
            counts["scan"] += any(frame.f_code.co_name == "check_overflow" for frame, _ in walk_stack(None))
            return operator(*args, **kwargs or {})

    def counted_step():
        with Operators():
            step()

    zero._LARGE_TENSOR = 0  # As in any real model, the norm is too costly to stand in for the scan.
    switch_plugin(plugin)
    trainee = build(replace(case, clip=CLIP, accumulation=1))
    for number in range(4):
        trainee.step(number)
    for param in trainee.model.parameters():
        param.register_hook(lambda gradient: gradient * math.inf)
    step, trainee.engine.step = trainee.engine.step, counted_step
    trainee.step(4)
    assert trainee.engine.optimizer.overflow
    return counts


IN_FP16 = {name: case for name, case in {**FAMILIES, **UNDER_ZERO}.items() if case.precision == "fp16"}
VOTES = 5  # The ranks ask each other whether a loss was NaN, which tells bad data from too high a scale.
PERSISTENT_COPIES = 15  # ZeRO-3 drops them in any step, so weight-edits takes their checksum.


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(IN_FP16.keys() - {"zero1", "zero1-fp16-overlapped"}))
def test_an_overflow_step_scans_no_more_than_stocks(name, release):
    case = IN_FP16[name]
    no_step = name == "fused" and within(release, ">=0.17.6,<=0.18.1")
    baseline = {"disable": set(PATCH_NAMES) - {"fp16-early-return"}} if no_step else None
    stock, patched = (on_ranks(count_overflow_step, case, plugin) for plugin in (baseline, {}))
    assert patched["scan"] <= stock["scan"] and bool(stock["scan"]) == bool(case.stage)
    assert patched["all"] <= stock["all"] + VOTES + (PERSISTENT_COPIES if case.stage == 3 else 0), (stock, patched)


def test_callbacks_hook_a_step_only_while_they_have_work():
    def work():
        ds_gradfix.apply(audit_every=8)
        trainee = build(Case(2, "bf16", clip=CLIP))

        def callbacks_at(point):
            chain = state_of(trainee.engine).chains.get(point, ())
            return [context.owner for _, context in chain if context.owner[0].isupper()]

        for number in range(1, 18):
            if number > 4:
                audit = ["Audit"] if number % 8 == 0 else []
                assert callbacks_at(points.INNER_STEP) == callbacks_at(points.ZERO_GRAD) == audit, number
                assert callbacks_at(points.BACKWARD) == ["StepLosses", "StepForwards", "Audit"]
                assert callbacks_at(points.FORWARD) == ["StepForwards"]
            trainee.step(number - 1)
        audit = ds_gradfix.last_audit(trainee.engine)
        assert audit.step == 16 and audit.error is not None and not audit.findings

    on_ranks(work)
