"""A callback cannot break training: not when it fails on one rank, and not by what it puts on the model."""

import copy
import io
import math
import os
import pickle
from collections import Counter
from dataclasses import replace

import pytest
from helpers import all_warnings, build, on_ranks

import ds_gradfix
from ds_gradfix import callbacks
from ds_gradfix.audit.audited_step import AuditedStep
from ds_gradfix.audit.capture import window
from ds_gradfix.audit.checks import GradientCheck, ReplicasCheck, UpdateCheck, WeightsCheck, gradient, resume
from ds_gradfix.audit.checks.forward import ForwardCheck
from ds_gradfix.callbacks import losses
from ds_gradfix.callbacks.graph_trace import GraphTrace
from ds_gradfix.callbacks.nan_trace import NanTrace
from ds_gradfix.callbacks.second_run import SecondRun
from ds_gradfix.journal.writer import Writer
from ds_gradfix.runtime.state import state_of
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP
from ds_gradfix.verify.scenarios.gradients import gradient_tripled
from ds_gradfix.versions import within

# Every callback has something to do: a layer is never used, and two steps have a NaN.
EVENTFUL = Case(stage=2, clip=CLIP, steps=22, unused="always")
NAN_STEPS = (4, 6)
OPTIONAL = (callbacks.LayerNormsCallback, callbacks.JournalRecorder, callbacks.JournalFingerprints)
# These fail before a collective, between two, after the last, and inside the forward, the backward and the step.
FAULTS = {
    callbacks.Audit: ["start", "_prepare", "_judge_step", "_verdict", "_judge_load"],
    window.Window: ["_see_gradient", "_enter", "_leave", "add_up"],
    AuditedStep: ["end_backwards"],
    GradientCheck: ["before_inner_step", "_compare"],
    gradient: ["explain"],
    UpdateCheck: ["after_inner_step"],
    WeightsCheck: ["judge"],
    ReplicasCheck: ["_note_bucket", "judge"],
    ForwardCheck: ["prepare", "before_step", "_compare"],
    resume: ["take_state"],
    callbacks.DeadParameters: [
        "start",
        "_before_update",
        "_after_update",
        "_share_signs",
        "_start_trace",
        "_report_without_gradient",
    ],
    GraphTrace: ["attach", "enter", "_see_module_run", "follow_graph", "_see_output", "cuts"],
    callbacks.BadSteps: ["_note_culprits", "_loss_was_bad", "_diagnose", "_renew_trace"],
    NanTrace: ["attach", "_see_forward", "_see_gradient", "first_bad_place"],
    callbacks.UnoptimizedParameters: ["start", "_look"],
    callbacks.ClipLimit: ["_repeat_after_resume"],
    callbacks.IgnoredClipping: ["_see_clipping"],
    callbacks.ClearedParts: ["start", "_see_call"],
    callbacks.BareBackward: ["_mark_outputs", "_compare_gradients"],
    callbacks.LayerNormsCallback: ["_before_update", "_after_update", "_join", "_publish"],
    callbacks.JournalRecorder: [
        "start",
        "_write_step",
        "_write_warning",
        "_write_audit",
        "_write_origin",
        "_write_resume",
    ],
    Writer: ["note_learning_rate"],
    losses: ["_copy_of_loss"],
    callbacks.StepForwards: ["_keep_inputs", "_keep_outputs", "_follow_loss", "_keep_peak"],
    SecondRun: ["_doubt", "_attempt"],
    callbacks.JournalFingerprints: ["_see_inputs", "_note_groups", "_before_update", "_write_fingerprints"],
    callbacks.Verdicts: ["start", "_note_step", "_note_audit"],
    callbacks.Spikes: ["_load_norms"],
}


def train_eventfully(case, broken=None, rank=1):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    collectives = Counter()

    class Collectives(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            collectives[str(operator)] += operator.namespace == "c10d"
            return operator(*args, **kwargs or {})

    def fail(*args, **kwargs):
        raise MemoryError("planted")

    if broken and os.environ["RANK"] == str(rank):
        setattr(*broken, fail)
    is_recorder = broken and broken[0] in (Writer, *OPTIONAL)
    records = {"journal": scratch_folder(), "layer_norms_every": 5} if is_recorder else {}
    ds_gradfix.apply(audit_every=10, **records)
    with captured_messages() as warnings:
        trainee = build(case)
        with Collectives():
            for step in range(case.steps):
                trainee.case = replace(case, fault=InjectedFault(math.nan, step) if step in NAN_STEPS else None)
                trainee.step(step)
                torch.nn.utils.clip_grad_norm_(trainee.model.parameters(), math.inf)
                trainee.model.zero_grad()
        trainee.engine.save_checkpoint(str(scratch_folder()))
        trainee.engine.load_checkpoint(str(scratch_folder()))
    weights = {name: part.tolist() for name, (_, part) in trainee.snapshot().weights.items()}
    return weights, +collectives, [text for text in warnings if "was skipped" not in text]


@pytest.fixture(scope="module")
def undisturbed():
    return run_ranks(train_eventfully, EVENTFUL)


def test_every_callback_is_made_to_fail():
    assert {*callbacks.CALLBACKS} <= {
        *FAULTS,
        callbacks.StepLosses,
        callbacks.FrameworkSettings,
        callbacks.UnmanagedEdit,
        callbacks.TwoCounts,
    }
    assert [(owner, each) for owner, methods in FAULTS.items() for each in methods if not hasattr(owner, each)] == []


@pytest.mark.skipif(within(installed_release(), "<0.19.5"), reason="it watches only unmanaged accumulation")
def test_the_check_of_gradient_edits_steps_aside_too():
    def work():
        callbacks.UnmanagedEdit._see_edit = lambda *arguments: 1 / 0
        engine, *_ = gradient_tripled(Case(2, offload=True, config={"managed_gradient_accumulation": False}))
        assert engine.global_steps == 1

    assert ["gradient edits failed" in text for text in all_warnings(work)] == [True, True]


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        ({"layer_norms_every": 1}, set()),
        ({"audit_every": 0}, {callbacks.LayerNormsCallback, callbacks.JournalFingerprints, callbacks.Audit}),
        ({"journal": None}, {*OPTIONAL}),
    ],
)
def test_only_the_callbacks_that_the_settings_want_are_made(settings, left_out):
    def work():
        ds_gradfix.apply(**{"journal": scratch_folder(), **settings})
        with captured_messages() as warnings:
            (trainee := build(Case(ranks=1))).step(0)
        assert ds_gradfix.last_step(trainee.engine).step == 1 and warnings == []
        assert (ds_gradfix.last_audit(trainee.engine) is None) == (callbacks.Audit in left_out)
        return [type(each) for each in state_of(trainee.engine).callbacks]

    assert on_ranks(work, ranks=1) == [each for each in callbacks.CALLBACKS if each not in left_out]


@pytest.mark.long
@pytest.mark.parametrize("method", ["_compare_settings", "_check_first_backward"])
def test_the_comparison_with_the_frameworks_settings_fails_alone(method, monkeypatch):
    original = getattr(callbacks.FrameworkSettings, method)

    def fail_on_one_rank(*args):
        return original(*args) if os.environ["RANK"] == "0" else 1 / 0

    job = FrameworkJob("accumulate")
    sound = trial._on_ranks(job, True, {}, False)[0].outcome
    monkeypatch.setattr(callbacks.FrameworkSettings, method, fail_on_one_rank)
    quiet, failed = (each.outcome for each in trial._on_ranks(job, True, {}, False))
    assert quiet.digest == sound.digest and quiet.warnings == [] and "failed on rank 1" in failed.warnings[0]


def test_losses_that_cannot_be_kept_turn_off_their_readers_with_one_warning(undisturbed):
    (weights, _, quiet), (_, _, (said,)) = run_ranks(train_eventfully, EVENTFUL, (losses, "_copy_of_loss"))
    assert weights == undisturbed[0][0] and quiet == []
    assert said.startswith("The diagnosis of skipped steps and spikes failed on rank 1")


@pytest.mark.parametrize(("owner", "method"), [(owner, each) for owner, methods in FAULTS.items() for each in methods])
@pytest.mark.slow
def test_a_callback_that_fails_on_one_rank_says_so_once_and_steps_aside(owner, method, undisturbed):
    (weights, collectives, quiet), (_, its_collectives, (said,)) = run_ranks(
        train_eventfully, EVENTFUL, (owner, method)
    )
    assert "failed on rank 1, and is off (MemoryError: planted)" in said and quiet == []
    assert weights == undisturbed[0][0] and collectives == its_collectives


@pytest.mark.parametrize(
    "broken", [(ReplicasCheck, "judge"), (callbacks.DeadParameters, "_share_signs"), (callbacks.BadSteps, "_diagnose")]
)
def test_a_failure_on_one_rank_of_a_pipeline(broken):
    case = replace(EVENTFUL, stage=1, pipeline=2, ranks=4, steps=7)
    results = run_ranks(train_eventfully, case, broken, 3, ranks=4)
    assert [len(warnings) for _, _, warnings in results] == [0, 0, 0, 1]


def test_a_run_that_skips_every_step_still_stops_when_its_diagnosis_has_failed():
    def work():
        if os.environ["RANK"] == "1":
            callbacks.BadSteps._note_culprits = None
        ds_gradfix.apply(max_skipped_steps=3)
        trainee = build(Case(stage=2, fault=InjectedFault(math.nan, 0)))
        with pytest.raises(ds_gradfix.GradfixError) as error:
            for _ in range(3):
                trainee.step(0)
        return str(error.value)

    first, second = run_ranks(work)
    assert first == second and "3 steps in a row were skipped.\n  The cause is unknown." in first


def traced(adjust=None):
    """Returns a trainee whose model both probes are following."""
    ds_gradfix.apply()
    trainee = build(replace(EVENTFUL, stage=0, ranks=1, fault=InjectedFault(math.nan, 2)), adjust=adjust)
    for step in range(4):
        trainee.step(step)
    assert trainee.model.optional.weight._backward_hooks and len(trainee.model.optional.weight._backward_hooks) == 2
    return trainee


@pytest.mark.any_release
@pytest.mark.parametrize("moment", ["between steps", "inside the forward"])
def test_nothing_stays_in_a_pickle_or_a_deep_copy(moment):
    def work():
        import torch

        copies = []

        def take_copies(*args):
            layer, file = trainee.model.optional, io.BytesIO()
            assert bool(layer._forward_hooks) == (moment == "inside the forward")
            torch.save(layer, file)
            assert b"gradfix.callbacks" not in file.getvalue()
            copies.extend([copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))])

        trainee = traced()
        if moment == "between steps":
            take_copies()
        else:
            trainee.model.head.register_forward_hook(take_copies)
            trainee.step(4)
        return [
            (len(each._forward_hooks), vars(each._forward_hooks), len(each.weight._backward_hooks or ()))
            for each in copies
        ]

    assert on_ranks(work, ranks=1) == [(0, {}, 0)] * 2


def test_a_traced_layer_can_be_scripted():
    def work():
        import torch

        layer = traced().model.stem
        return torch.jit.script(layer)(torch.ones(5)).equal(layer(torch.ones(5)))

    assert on_ranks(work, ranks=1)


def test_a_forward_that_raises_leaves_no_hook():
    def work():
        trainee = traced()
        with pytest.raises(TypeError):
            trainee.engine(None)
        return sum(len(module._forward_hooks) for module in trainee.model.children())

    assert on_ranks(work, ranks=1) == 0
