"""The live audit on healthy runs, on stock's real defects, and its schedule, record and settings."""

import logging
import math
import os
from collections import Counter
from dataclasses import replace

import pytest
from helpers import build, on_ranks, train, warnings_of
from maintenance.coverage import BROKEN, FALSE, FLAGGED, MISSED, audit_scenario, audited_scenarios
from maintenance.results import CONTROLS

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.plugin import AUDITED, OBSERVED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios import CLIP, FAMILIES
from ds_gradfix.versions import within

any_release = pytest.mark.any_release

HEALTHY = {
    **CONTROLS,
    "adam": Case(stage=2, precision="bf16", optimizer="adam", weight_decay=0.1, groups=2, accumulation=4, ranks=3),
    "experts": Case(stage=2, precision="bf16", experts=2, ranks=4, clip=CLIP),
    "tensor-parallel": Case(stage=1, tensor_parallel=2, ranks=4, clip=CLIP),
    "tied-pipeline": Case(stage=1, pipeline=2, tied=True, accumulation=3, ranks=4, clip=CLIP),
    "tied": Case(stage=3, tied=True, checkpointing="nonreentrant"),
    "reentrant": Case(stage=2, checkpointing="reentrant", loss="penalty", accumulation=2),
    "frozen": Case(stage=2, frozen_later=("middle",), optimizer="momentum", unused="always"),
}


def has_master_weights(case):
    return bool(case.stage) or case.precision != "fp32"


def audits_of(case, **settings):
    def work():
        ds_gradfix.apply(**settings)
        with captured_messages(logging.INFO) as texts:
            trainee, records = build(case), []
            assert ds_gradfix.last_audit(trainee.engine) is None
            for step in range(case.steps):
                trainee.step(step)
                records.append(ds_gradfix.last_audit(trainee.engine))
        return records, texts[1:]

    results = run_ranks(work, ranks=case.ranks)
    assert all(records == results[0][0] for records, _ in results)
    return results[0]


@pytest.mark.long
@any_release
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_passes_every_check_and_gets_one_line(name):
    records, (line,) = audits_of(replace(HEALTHY[name], steps=5), audit_every=1)
    for step, record in enumerate(records, 1):
        assert (record.step, record.findings, record.not_judged) == (step, [], {})
        assert {"gradient", "update", "rate"} <= set(record.passed)
        assert ("weights" in record.passed) == has_master_weights(HEALTHY[name])
        assert "forward" in record.passed or not HEALTHY[name].stage
        assert record.error <= HEALTHY[name].tolerance
    assert line.startswith("Audit of the first 3 updates: no fault found. The gradient is within ")


def test_a_skipped_step_passes_its_audit_on():
    records, _ = audits_of(Case(stage=2, steps=9, fault=InjectedFault(math.nan, 1)), audit_every=7)
    assert [record.step for record in records] == [1, 1, 3, 4, 4, 4, 7, 7, 7]


def test_it_can_be_turned_off():
    assert audits_of(Case(stage=2), audit_every=0) == ([None] * 3, [])


@pytest.mark.long
@any_release
@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_step_has_no_hook_on_any_parameter(family):
    def work():
        ds_gradfix.apply()
        trainee, hooks = build(FAMILIES[family]), []
        for step in range(4):
            hooks.append(sum(len(param._backward_hooks or ()) for param in trainee.params.values()))
            trainee.step(step)
        return hooks, [param._backward_hooks for param in trainee.params.values()]

    hooks, tables = on_ranks(work, ranks=FAMILIES[family].ranks)
    assert hooks == [len(tables)] * 3 + [0]
    assert tables == [None] * len(tables)  # Autograd would enter Python for an empty table too.


def test_the_collectives_do_not_grow_with_the_model_or_the_micro_batches():
    def count(case, every):
        from torch.utils._python_dispatch import TorchDispatchMode

        counts = Counter()

        class Collectives(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                counts[operator.namespace] += 1
                return operator(*args, **kwargs or {})

        ds_gradfix.apply(audit_every=every)
        trainee = train(case)
        with Collectives():
            trainee.step(3)
        return counts["c10d"]

    cases = [Case(stage=2), Case(stage=2, accumulation=5, groups=3, frozen=("stem", "middle"))]
    assert [on_ranks(count, case, 4) - on_ranks(count, case, 1000) for case in cases] == [30, 30]


# The manual lists these among the audit's limits.
KNOWN_MISSES = (
    *("muon-reduction/zero2", "muon-momentum/zero3", "warmup-groups/plain"),
    *("gas-scaling/second-engine", "fp32-buffers/rope"),
    "reload-states/groups",
    *("fp32-buffers/zero-init", "fp32-list/zero-init", "fp8-cast/zero2", "top-k-capacity/plain"),
    *("tiled-loss/accumulation", "tiled-batch/plain", "sequence-exchange/batches", "sequence-exchange/batch-first"),
    *("communication-dtype/zero3", "gloo-gather/no-engine", "all-reduce-fetch/zero3"),
    *("tiled-labels/masked", "two-schedulers/plain"),
    *("bf16-set-gradient/tripled", "stale-gradients/read-by-script"),
    *(f"early-gradient-edit/{name}" for name in ("offload", "unmanaged", "unmanaged-offload")),
    # These releases also lose micro-batches there, which the audit does see.
    *([] if within(installed_release(), ">=0.17.6,<=0.18.2") else ["accumulation-dtype/zero2"]),
    *(f"universal-resume/{name}" for name in ("pipeline-rates", "zero2-order", "zero3-order", "zero3-counts")),
)


@pytest.mark.parametrize(
    "scenario",
    [
        # Most of the misses are of defects that only older releases have.
        pytest.param(each, id=each.id, marks=any_release if each.id in KNOWN_MISSES else ())
        for each in audited_scenarios(installed_release())
    ],
)
@pytest.mark.slow
def test_it_flags_stocks_defects_and_nothing_else(scenario, known_miss):
    kind, outcome = audit_scenario(scenario)
    assert kind not in (FALSE, BROKEN), (outcome, outcome.warnings, outcome.traceback)
    known_miss(scenario.id in KNOWN_MISSES and kind in (FLAGGED, MISSED), "the audit does not see this defect")
    assert kind != MISSED, (outcome, outcome.warnings)


BEYOND_THE_GRADIENT = {
    "onebit-variance/lamb": "times the learning rate in embedding.weight",
    "muon-skipped/plain": "as under plain SGD",
    "warmup-start/plain-cosine": "but its warm-up starts at 0",
    "head-norms/autotp": "give them different gradients: layers.0.self_attn.q_norm.weight",
    "universal-resume/buffers": "the loaded buffers differ from the saved ones",
    "hpz-stale-copy/zero-init": "computed with other weights than the master weights, first in the forward",
    "stale-gradients/set-by-script": "",
}


@pytest.mark.long
@any_release
@pytest.mark.parametrize(
    "scenario",
    [each for each in audited_scenarios(installed_release()) if each.id in BEYOND_THE_GRADIENT],
    ids=lambda each: each.id,
)
def test_faults_of_the_other_checks_are_worded_and_their_repairs_pass(scenario):
    kind, observed = audit_scenario(scenario)
    assert kind not in (FALSE, MISSED, BROKEN)
    assert kind != FLAGGED or any(BEYOND_THE_GRADIENT[scenario.id] in each.text for each in observed.findings)
    assert scenario.run(AUDITED).findings == []


@any_release
def test_dropped_micro_batches_are_named_with_their_patch(release):
    outcome = run_trial(Case(stage=2, accumulation=4, steps=1), OBSERVED, check_norm=False)
    assert bool(outcome.findings) == bool(outcome.problems) == within(release, "==0.17.6")
    for finding in outcome.findings:
        assert "Micro-batches 1, 2 and 3 of 4 did not count." in finding.text
        assert "zero2-accumulation" in finding.patches and "turn observe off" in finding.text


OBSERVED_CASES = {
    **{
        family: replace(CONTROLS[family], optimizer="adam", weight_decay=0.1, accumulation=3, frozen_later=("middle",))
        for family in FAMILIES
    },
    # Stock divides differently if the loss is the forward's own output.
    "own-output": Case(accumulation=2, boundaries="trainer"),
}


@pytest.mark.long
@any_release
@pytest.mark.parametrize("name", OBSERVED_CASES)
def test_observe_keeps_stocks_bits_and_its_norm(name):
    case = OBSERVED_CASES[name]

    def work(plugin):
        switch_plugin(plugin)
        trainee, seen = build(case), []
        for step in range(4):
            trainee.step(step)
            snapshot = trainee.snapshot()
            seen.append((repr(snapshot.norm), {name: part.tobytes() for name, (_, part) in snapshot.masters.items()}))
        return seen

    assert run_ranks(work, OBSERVED, ranks=case.ranks) == run_ranks(work, None, ranks=case.ranks)


def test_observe_says_what_it_holds_back_and_lets_a_nan_through():
    def work():
        os.environ["DS_GRADFIX_OBSERVE"] = "1"
        ds_gradfix.apply()
        with captured_messages(logging.INFO) as texts:
            trainee = train(Case(fault=InjectedFault(math.nan), steps=2))
        states = {each.state for each in ds_gradfix.status().patches.values()}
        return texts, states, bool(trainee.model.head.weight.isfinite().all())

    (start, *warnings), states, finite = on_ranks(work)
    assert "observe is on, so nothing is changed.\n  grad_norm would be the norm after clipping." in start
    assert "active" not in states and not finite
    assert "the step was applied all the same" in warnings[0] and "nonfinite-skip" in warnings[0]


def test_strict_stops_every_rank_of_a_pipeline():
    def work():
        ds_gradfix.apply(strict=True, disable="frozen-params")
        trainee = build(Case(stage=1, pipeline=2, ranks=4, frozen_later=("head",), optimizer="momentum"))
        trainee.step(0)
        with pytest.raises(ds_gradfix.GradfixError) as error:
            trainee.step(1)
        return str(error.value), ds_gradfix.last_audit(trainee.engine).findings[0].patches

    ((text, patches),) = set(run_ranks(work, ranks=4))
    assert text.startswith("Audit of step 2: frozen parameters moved: ") and patches == ("frozen-params",)


def test_a_finding_is_warned_of_once_and_no_all_clear_follows():
    records, (text,) = audits_of(Case(pipeline=2, clip=CLIP), disable="model-parallel-norm")
    assert all(record.findings and "gradient" not in record.passed for record in records)
    assert text == records[0].findings[0].text and "model-parallel-norm" in text


@pytest.mark.skipif(within(installed_release(), "<0.17.6"), reason="Muon came with 0.17.6")
def test_what_cannot_be_judged_never_counts_as_passed():
    from ds_gradfix.verify.replay import muon
    from ds_gradfix.verify.replay.closed_form import WHOLE_GRADIENTS

    def work(clip):
        ds_gradfix.apply(observe=True)
        return ds_gradfix.last_audit(
            muon.measure(Case(stage=2, zero=WHOLE_GRADIENTS, config=muon.CONFIG, clip=clip))[0]
        )

    record = on_ranks(work, 0.0)
    assert record.error is None and record.findings == [] and not {"gradient", "update"} & set(record.passed)
    assert "Muon" in record.not_judged["gradient"] and "cannot be predicted" in record.not_judged["update"]
    assert "too small to be orthogonal in layers.*.weight" in on_ranks(work, 0.1).findings[0].text


def test_last_audit_refuses_a_stock_engine():
    with pytest.raises(ds_gradfix.GradfixError, match="not a patched DeepSpeed engine"):
        ds_gradfix.last_audit(object())


def test_it_names_weights_that_differ_between_ranks():
    def work():
        ds_gradfix.apply(audit_every=5)
        trainee = train(Case())
        trainee.model.head.bias.data[3] += 1e-6 * trainee.replica
        with captured_messages() as warnings:
            trainee.step(3)
            assert warnings == []
            trainee.step(4)
        return warnings

    (text,) = on_ranks(work)
    assert "step 5: these parameters differ between ranks: head.bias." in text


@pytest.mark.parametrize(
    ("layers", "finding"),
    [
        ((("early",), ("late",)), "were reduced on some ranks only"),
        ((("early", "late"), ("late", "early")), "were reduced in different orders on different ranks"),
    ],
)
def test_it_names_layers_that_the_ranks_use_differently(layers, finding):
    def adjust(model):
        from ds_gradfix.verify.replay.model import error

        def forward(x, target):
            for name in ("stem", *layers[int(os.environ["RANK"])], "head"):
                x = getattr(model, name)(x)
            return error(x, target)

        model.forward = forward

    case = Case(stage=2, zero={"reduce_bucket_size": 1000}, steps=1)
    of_gradient, *_, text = warnings_of(case, {"disable": ["routed-experts"]}, adjust=adjust)
    assert "the gradient is off by" in of_gradient and "To report it" not in of_gradient
    assert f"{finding}: early.weight, late.weight." in text
