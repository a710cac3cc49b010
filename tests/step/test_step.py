"""One Step owns the norm and the verdict, in every family."""

import math
from dataclasses import replace

import pytest
from helpers import build, on_ranks

import ds_gradfix
from ds_gradfix.callbacks.base import Callback
from ds_gradfix.patches import PATCH_NAMES
from ds_gradfix.runtime import chains
from ds_gradfix.step import Phase
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios import CLIP, FAMILIES
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release
each_family = pytest.mark.parametrize("family", FAMILIES)


def listen(listeners):
    """Adding a callback takes one class, and one entry in the list."""
    chains.CALLBACKS = (*chains.CALLBACKS, type("Listening", (Callback,), {"listeners": lambda self: listeners}))


@each_family
def test_every_step_passes_every_phase_and_a_skip_has_its_reason(family):
    case = replace(FAMILIES[family], clip=CLIP, fault=InjectedFault(math.nan))

    def work():
        seen, reasons = [], []
        listen({phase: lambda step: seen.append((step.number, step.phase)) for phase in Phase})
        ds_gradfix.apply()
        trainee = build(case)
        for step in range(3):
            trainee.step(step)
            reasons.append(ds_gradfix.last_step(trainee.engine).skip_reason)
        return seen, reasons

    phases = [(number, phase) for number in (1, 2, 3) for phase in list(Phase)[1:]]
    reasons = [None, "overflow" if case.precision == "fp16" else "nonfinite", None]
    assert run_ranks(work, ranks=case.ranks) == [(phases, reasons)] * case.ranks


def final_gradients(case, phase, nvme=False):
    """Returns this rank's parts, and PyTorch's whole gradients."""
    from ds_gradfix.verify.harness.ranks import scratch_folder
    from ds_gradfix.verify.replay.reference import Reference

    if nvme:
        from harm.kernels import use_files_for_nvme

        use_files_for_nvme()
        case = replace(case, zero={"offload_optimizer": {"device": "nvme", "nvme_path": str(scratch_folder())}})
    parts = []

    def keep(step):
        names = {param: name for name, param in trainee.params.items()}
        for param, values, start in step.gradients():
            parts.append((names[param], start, (values.flatten().float() / step.loss_scale).tolist()))

    listen({phase: keep})
    ds_gradfix.apply()
    trainee = build(case)
    trainee.step(0)
    wanted = Reference(case, "cpu")._micro_batch_gradients(0)
    return parts, {name: rows.mean(0).flatten().tolist() for name, rows in wanted.items()}


@pytest.mark.parametrize("phase", [Phase.GRADIENTS_FINAL, Phase.VERDICT], ids=lambda phase: phase.name)
@pytest.mark.parametrize("family", [*FAMILIES, "nvme"])
@pytest.mark.slow
def test_the_final_gradients_are_pytorchs(family, phase):
    case = replace(FAMILIES.get(family, FAMILIES["zero3-offload"]), accumulation=2)
    results = run_ranks(final_gradients, case, phase, family == "nvme", ranks=case.ranks)
    whole = {name: [None] * len(values) for name, values in results[0][1].items()}
    for name, start, values in (part for parts, _ in results for part in parts):
        whole[name][start : start + len(values)] = values
    for name, wanted in results[0][1].items():
        assert math.dist(whole[name], wanted) <= case.tolerance * math.hypot(*wanted), name


def skip_second_step(settings, step):
    return "planted" if step.number == 2 else None


@each_family
def test_another_rule_skips_with_the_true_norm_and_leaves_the_loss_scale_alone(family):
    case = replace(FAMILIES[family], clip=CLIP, optimizer="momentum")

    def work():
        chains.RULES = (*chains.RULES, skip_second_step)
        ds_gradfix.apply()
        trainee, snapshots = build(case), []
        with captured_messages() as warnings:
            for step in range(3):
                trainee.step(step)
                snapshots.append(trainee.snapshot())
        return snapshots, warnings

    for (first, second, third), warnings in run_ranks(work, ranks=case.ranks):
        assert (second.record.skip_reason, second.applied, second.scheduler_steps) == ("planted", False, 1)
        assert warnings == []
        assert CLIP < second.record.grad_norm_pre_clip < 1 and third.record.loss_scale == first.record.loss_scale
        assert all((second.masters[name][1] == part).all() for name, (_, part) in first.masters.items())
        assert (third.applied, third.skipped_steps) == (True, 1) and third.record.grad_norm_pre_clip < 1


@each_family
@pytest.mark.parametrize("fault", [None, InjectedFault(math.nan)], ids=["healthy", "nan"])
@pytest.mark.slow
def test_with_every_patch_disabled_a_run_is_stocks(family, fault, release):
    """That covers its weights, the norm that it reports, and its crashes."""
    # ZeRO-1 of these releases hangs when one rank alone overflows.
    ranks = 1 if family == "zero1" and within(release, ">=0.17.1,<=0.17.6") else FAMILIES[family].ranks
    case = replace(FAMILIES[family], clip=CLIP, optimizer="adam", accumulation=2, fault=fault, ranks=ranks)
    stock, ours = (run_trial(case, plugin, check_norm=True) for plugin in (None, {"disable": PATCH_NAMES}))
    own_record = "reports pre-clip norm"  # Stock has no such record.
    assert (stock.digest, stock.problems) == (
        ours.digest,
        [each for each in ours.problems if own_record not in each.text],
    )


def test_accumulation_that_is_raised_in_mid_run_gets_its_patch(release):
    def work():
        import torch

        ds_gradfix.apply()
        trainee = build(Case(loss="penalty", ranks=1))
        engine, weight = trainee.engine, trainee.model.head.weight
        states = [ds_gradfix.status().patches["gas-scaling"].state]
        engine.set_train_batch_size(4 * engine.train_batch_size())
        before = weight.detach().clone()
        for micro in range(4):
            engine.backward(0 * engine(*trainee.batch(0, micro)) + weight.sum())  # The forward never sees this term.
            engine.step()
        states.append(ds_gradfix.status().patches["gas-scaling"].state)
        return states, torch.allclose(before - weight, torch.tensor(2 / 3))

    states = (
        ["not needed for this config", "active"] if within(release, ">=0.16.0") else ["not needed on this release"] * 2
    )
    assert on_ranks(work, ranks=1) == (states, True)


def test_deepspeeds_own_finding_stands_where_the_norm_misses_it(release):
    """Under tensor parallelism, the norm takes a replicated parameter from the first rank alone."""
    wrappers = [Case(precision="bf16", fused=True), Case(precision="fp16", fused=True)]
    case = replace(wrappers[within(release, "<0.17.6")], tensor_parallel=2, config={"wall_clock_breakdown": True})

    def work():
        ds_gradfix.apply()
        trainee = build(case)
        trainee.model.head.weight.register_hook(lambda grad: grad * (math.nan if trainee.engine.global_rank else 1))
        trainee.step(0)
        return ds_gradfix.last_step(trainee.engine).skipped, bool(trainee.model.head.weight.isfinite().all())

    assert run_ranks(work) == [(True, True)] * 2


def test_a_sparse_gradient_on_one_pipeline_stage():
    def work():
        import deepspeed
        import torch

        ds_gradfix.apply()
        layers = [torch.nn.Embedding(4, 4, sparse=True), torch.nn.Linear(4, 4)]
        module = deepspeed.pipe.PipelineModule(layers, 2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
        config = Case(precision="fp16", clip=CLIP).deepspeed_config()
        engine = deepspeed.initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), 1), config=config)[0]
        before = torch.nn.utils.parameters_to_vector(engine.optimizer.fp32_groups[0]).detach()
        engine.train_batch(iter([(torch.arange(4), torch.ones(4, 4).half())]))
        return float(before.dist(torch.nn.utils.parameters_to_vector(engine.optimizer.fp32_groups[0])))

    assert math.hypot(*run_ranks(work, seconds=20)) == pytest.approx(CLIP, rel=0.01)
