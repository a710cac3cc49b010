"""The forward check names faults in real gathers, and accuses no script that writes to its own weights."""

import functools
import logging
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
from helpers import build, on_ranks

import ds_gradfix
from ds_gradfix.audit.capture import gathers
from ds_gradfix.fingerprint.bits import Bits
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.graph import current_backward
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios.streams import overlapping
from ds_gradfix.verify.streams.check import check_streams
from ds_gradfix.versions import within

any_release = pytest.mark.any_release

# Nothing is kept for the backward, which then gathers again.
REGATHERS = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 10}
HPZ = {**REGATHERS, "zero_hpz_partition_size": 2}
ZERO3 = Case(stage=3, precision="bf16", accumulation=3, zero=REGATHERS)


def only_on(releases):
    return pytest.mark.skipif(not within(installed_release(), releases), reason=f"this needs {releases}")


def verdict(engine):
    """Returns "passed", the reason for not judging, or the finding."""
    record = ds_gradfix.last_audit(engine)
    found = [each for each in record.findings if each.kind == "forward"]
    return found[0] if found else "passed" if "forward" in record.passed else record.not_judged["forward"]


def gathered(params, **options):
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(list(params), **options)


# Faults.


def spoil_gathers(trainee, name, spoil, when=lambda: True, source="ds_tensor"):
    """Rank 1 sends spoil(its part) into ZeRO-3's gathers of this weight. What it keeps stays right."""
    target = trainee.params[name]

    def gather(original, params, *args, **kwargs):
        part = getattr(target, source)
        if trainee.replica == 1 and part is not None and when():
            setattr(target, source, sent := spoil(part))
            vars(sent).update(vars(part))
        try:
            return original(params, *args, **kwargs)
        finally:
            setattr(target, source, part)

    for param in trainee.params.values():
        param.all_gather_coalesced = functools.partial(gather, param.all_gather_coalesced)


def stale(trainee):
    old = trainee.model.middle.weight.ds_tensor.clone()
    trainee.step(1)
    spoil_gathers(trainee, "middle.weight", lambda part: old.clone())


def planted(spoil, when=lambda engine: True, **options):
    return lambda trainee: spoil_gathers(trainee, "middle.weight", spoil, lambda: when(trainee.engine), **options)


def one_bit(part):
    spoiled = part.clone()
    spoiled.view(torch.int16)[1] ^= 1
    return spoiled


def in_backward(engine):
    return current_backward() >= 0


FIRST = "in the forward of micro-batch 1"
ZEROED, ZEROED_IN_BACKWARD = planted(torch.zeros_like), planted(torch.zeros_like, in_backward)
GATHER_FAULTS = {
    "stale": (ZERO3, stale, FIRST),
    "zero": (ZERO3, ZEROED, FIRST),
    "shifted": (replace(ZERO3, precision="fp32"), planted(lambda part: part.roll(1)), FIRST),
    "negated": (ZERO3, planted(torch.neg), FIRST),
    "one bit": (ZERO3, planted(one_bit), FIRST),
    "backward": (ZERO3, ZEROED_IN_BACKWARD, "in the backward of micro-batch 1"),
    "last": (ZERO3, planted(torch.zeros_like, lambda engine: engine.micro_steps % 3 == 2), "of micro-batch 3"),
    "recomputed": (replace(ZERO3, checkpointing="reentrant"), ZEROED_IN_BACKWARD, "a recomputation of micro-batch 1"),
    "frozen": (replace(ZERO3, frozen=("middle",)), ZEROED, FIRST),
    "hpz": (replace(ZERO3, zero=HPZ), planted(torch.zeros_like, source="ds_secondary_tensor"), "in the backward"),
}


@pytest.mark.long
@any_release
def test_a_fault_in_a_gather_is_named_with_its_weight_its_moment_and_its_rank():
    def work():
        ds_gradfix.apply()
        found = {}
        for name, (case, plant, _) in GATHER_FAULTS.items():
            (trainee := build(case)).step(0)
            assert verdict(trainee.engine) == "passed", name
            plant(trainee)
            trainee.step(2)
            found[name] = verdict(trainee.engine)
        return found

    for name, finding in on_ranks(work, seconds=120).items():
        assert getattr(finding, "parameters", finding) == ("middle.weight",), name
        assert "rank 0 and rank 1 computed with" in finding.text and GATHER_FAULTS[name][2] in finding.text, name
        assert name == "one bit" or "in the part kept by rank 1." in finding.text, name


@any_release
@only_on(">=0.13.2")
def test_leaves_tied_and_external_weights_are_covered():
    def as_leaf(model):
        from deepspeed.utils import set_z3_leaf_modules

        set_z3_leaf_modules(model, [type(model.routed)])

    def borrow(model):
        """The late layer's weight is used only by another module."""
        from ds_gradfix.verify.replay.model import error

        model.early.forward = lambda x: x @ model.late.weight
        model.forward = lambda x, target: error(model.head(model.early(model.stem(x))), target)

    def work():
        ds_gradfix.apply()
        for case, adjust, name in (
            (replace(ZERO3, routed=True), as_leaf, "routed.gate.weight"),
            (replace(ZERO3, tied=True), None, "early.weight"),
            (ZERO3, borrow, "late.weight"),
        ):
            (trainee := build(case, adjust=adjust)).step(0)
            assert verdict(trainee.engine) == "passed", name
            spoil_gathers(trainee, name, torch.zeros_like)
            trainee.step(1)
            assert verdict(trainee.engine).parameters == (name,)

    on_ranks(work)


@any_release
def test_what_one_rank_gets_from_the_gather_at_the_end_of_an_unaudited_step():
    """The next step gathers again, so the replicas check never sees this."""

    def work():
        ds_gradfix.apply(audit_every=5)
        found = []
        for case in (Case(stage=2, precision="bf16", ranks=3), replace(ZERO3, ranks=3)):
            trainee = build(case)
            wrapper, bias = trainee.engine.optimizer, trainee.model.stem.bias

            def step(*args, original=wrapper.step, trainee=trainee, bias=bias):
                original(*args)
                if trainee.replica == 2 and trainee.engine.global_steps == 3:
                    bias.data[0] += 1

            wrapper.step = step
            for index in range(5):
                trainee.step(index)
            found += ds_gradfix.last_audit(trainee.engine).findings
        return found

    findings = on_ranks(work, ranks=3)
    assert [(each.kind, each.parameters) for each in findings] == [("forward", ("stem.bias",))] * 2
    assert all(": rank 2 computed with" in each.text and "at the start of the step" in each.text for each in findings)


@any_release
@only_on(">=0.13.2,<=0.18.2")
def test_it_catches_hpzs_stale_copy():
    case = Case(stage=3, zero={"zero_hpz_partition_size": 2}, resume_at=1, steps=2)
    (finding,) = run_trial(case, {"disable": ["hpz-stale-copy"]}).findings
    assert finding.kind == "forward" and "head.weight" in finding.parameters and "hpz-stale-copy" in finding.patches


@any_release
@only_on(">=0.14.3")
def test_it_catches_padding_in_a_fetch_by_all_reduce_and_excuses_a_negative_zero(release):
    def work():
        ds_gradfix.apply(disable="all-reduce-fetch")
        zero = {"stage3_use_all_reduce_for_fetch_params": True, "stage3_param_persistence_threshold": 0}
        found = []
        for padding in (0, 100):
            layer = torch.nn.Linear(3, 3)
            torch.nn.init.constant_(layer.weight, -0.0)
            engine = probe.build(Case(stage=3, zero=zero), torch.nn.Sequential(layer))
            for param in layer.parameters() if probe.rank() == 1 else ():
                param.ds_tensor[-1] = padding  # This stands for whatever the allocator has left there.
            engine.backward(engine(torch.ones(3)).sum())
            engine.step()
            found.append(verdict(engine))
        return found

    clean, padded = on_ranks(work)
    assert clean == "passed"
    if within(release, "<=0.19.3"):
        assert padded.parameters == ("0.bias",) and "all-reduce-fetch" in padded.patches
    else:
        assert padded == "passed"


# Scripts.


def evaluate(trainee):
    with torch.no_grad():
        trainee.engine(*trainee.batch(0, 0))


def evaluating(trainee):
    trainee.engine.eval()
    evaluate(trainee)
    trainee.engine.train()


def swapped_through_data(trainee):
    """An EMA is swapped into the partitions for an evaluation, which leaves no trace in torch's version counters."""
    trainee.engine.empty_partition_cache()
    part = trainee.model.middle.weight.ds_tensor
    kept = part.clone()
    part.data.mul_(0.5)
    evaluating(trainee)
    trainee.engine.empty_partition_cache()
    part.data.copy_(kept)


def merged_and_unmerged(trainee):
    weight = trainee.model.middle.weight
    with gathered([weight]):
        weight.data.add_(3).sub_(3)


def edited(trainee):
    with gathered([weight := trainee.model.middle.weight], modifier_rank=0), torch.no_grad():
        weight.add_(0.1)


def noise_on_one_rank(trainee):
    trainee.model.stem.bias.data.add_(0.1 * trainee.replica)


def pruned_in_forward(model):
    forward = model.middle.forward

    def prune_and_run(x):
        model.middle.weight.data[0] = 0
        return forward(x)

    model.middle.forward = prune_and_run


def with_max_norm(model):
    class Lookup(torch.nn.Embedding):
        def forward(self, x):
            return x + super().forward(torch.tensor(probe.rank()))

    model.early = Lookup(3, 7, max_norm=0.1).bfloat16()


def selectively_checkpointed(model):
    from torch.utils import checkpoint

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model.forward = functools.partial(checkpoint.checkpoint, model.forward, use_reentrant=False, context_fn=contexts)


def in_mid_step(action):
    def script(trainee, step):
        for micro in range(trainee.case.accumulation):
            if micro == 1:
                action(trainee)
            trainee.engine.backward(trainee.engine(*trainee.batch(step, micro)))
            trainee.engine.step()

    return script


def between_steps(action):
    return lambda trainee, step: (action(trainee), trainee.step(step))


def plainly(trainee, step):
    trainee.step(step)


def resumed(trainee, step):
    trainee.engine.save_checkpoint(str(scratch_folder()), f"step{step}")
    trainee.step(step)
    trainee.engine.load_checkpoint(str(scratch_folder()), f"step{step}")
    trainee.step(step)


UNDER_HPZ, ZERO2 = replace(ZERO3, zero=HPZ), Case(stage=2, precision="bf16", accumulation=2)
PASSED, EDITS = "passed", "the script changes weights itself: "
SCRIPTS = {
    "evaluation": (ZERO3, None, in_mid_step(evaluating), PASSED),
    "edit between steps": (ZERO3, None, between_steps(edited), PASSED),
    "edit under ZeRO-2": (ZERO2, None, between_steps(edited), PASSED),
    "edit in mid-step": (ZERO3, None, in_mid_step(edited), EDITS + "middle.weight"),
    "swap": (ZERO3, None, in_mid_step(swapped_through_data), EDITS + "middle.weight"),
    "noise": (ZERO3, None, in_mid_step(noise_on_one_rank), EDITS + "stem.bias"),
    "noise under ZeRO-2": (ZERO2, None, between_steps(noise_on_one_rank), EDITS + "stem.bias"),
    "merge": (ZERO3, None, between_steps(merged_and_unmerged), PASSED),
    "merge into hpZ's copy": (UNDER_HPZ, None, between_steps(merged_and_unmerged), EDITS + "middle.weight"),
    "pruning into hpZ's copy": (UNDER_HPZ, pruned_in_forward, plainly, EDITS + "middle.weight"),
    "max_norm": (replace(ZERO3, zero={}), with_max_norm, plainly, EDITS + "early.weight"),
    "resume": (UNDER_HPZ, None, resumed, PASSED),
    "frozen for a step": (replace(ZERO3, frozen_later=("middle",), optimizer="adam"), None, plainly, PASSED),
    "offloaded": (replace(ZERO3, offload=True), None, plainly, PASSED),
    "selective checkpointing": (ZERO3, selectively_checkpointed, plainly, PASSED),
}
if within(installed_release(), ">=0.17.5"):
    SCRIPTS["autocast"] = (replace(ZERO3, precision="fp32", autocast="bf16"), None, plainly, PASSED)
if within(installed_release(), ">=0.19.6"):
    SCRIPTS["empty"] = (replace(ZERO2, empty_param=True), None, plainly, PASSED)


@pytest.mark.long
@any_release
def test_no_script_is_accused_and_none_loses_a_bit():
    def run(case, adjust, script, audit_every):
        ds_gradfix.apply(audit_every=audit_every)
        trainee, seen = build(case, adjust=adjust), []
        for step in range(2):
            script(trainee, step)
            seen.append(audit_every and verdict(trainee.engine))
        masters = [part.tobytes() for _, part in trainee.snapshot().masters.values()]
        return masters, seen

    def work():
        found = {}
        for name, (*script, _) in SCRIPTS.items():
            (unaudited, _), (audited, found[name]) = run(*script, 0), run(*script, 1)
            assert audited == unaudited, name
        return found

    found = on_ranks(work, seconds=180)
    assert {name: seen for name, seen in found.items() if set(seen) - {PASSED} != {SCRIPTS[name][-1]} - {PASSED}} == {}


def test_parametrizations_and_attention_pass():
    def work():
        ds_gradfix.apply()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(4, 2, 6), torch.nn.Linear(4, 4))
        torch.nn.utils.parametrizations.weight_norm(model[1])
        engine, seen = probe.build(Case(stage=3, zero=REGATHERS), model), []
        for _ in range(3):
            engine.backward(engine(torch.randn(3, 4)).square().mean())
            engine.step()
            seen.append(verdict(engine))
        return seen

    assert on_ranks(work) == [PASSED] * 3


# Cost.


@contextmanager
def counting_operators():
    from torch.utils._python_dispatch import TorchDispatchMode

    counts = Counter()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            counts[operator] += 1
            return operator(*args, **kwargs or {})

    with Operators():
        yield counts


def test_a_large_model_is_read_in_two_micro_batches_and_the_all_clear_says_so():
    def work():
        gathers._MOST_WEIGHTS, read, counts = 1, gathers._read, Counter()

        def counted(readings, weights, moment):
            with counting_operators() as operators:
                read(readings, weights, moment)
            counts[trainee.engine.micro_steps] += sum(operators.values())

        gathers._read = counted
        ds_gradfix.apply()
        with captured_messages(logging.INFO) as texts:
            trainee = build(replace(ZERO3, zero={**REGATHERS, "stage3_param_persistence_threshold": 0}))
            for step in range(4):
                trainee.step(step)
        return counts, len(trainee.params), "".join(texts)

    counts, weights, all_clear = on_ranks(work)
    assert list(counts) == [0, 1, 3, 4, 6, 7] and max(counts.values()) <= 2 * 13 * weights
    assert "forward (in the first 2 micro-batches)." in all_clear


def test_the_parts_sums_add_up_to_the_wholes_with_operators_that_do_not_grow_with_it():
    for size in (1, 49, 2**20):
        whole = torch.randn(size).bfloat16()
        with counting_operators() as operators:
            total, sample = (bits := Bits(whole, size)).total(), bits.sample(0, size)
        edges = [0, size // 3, size // 3, size - 1, size]
        parts = [(Bits(whole[left:right], size, left), left, right - left) for left, right in zip(edges, edges[1:])]
        assert sum(operators.values()) <= 5  # The counting itself adds a detach.
        assert sum(int(bits.total()) for bits, *_ in parts) % 2**16 == int(total) % 2**16
        assert sum(int(bits.sample(*own)) for bits, *own in parts) == int(sample)


@pytest.mark.long
def test_it_adds_no_race_and_no_wait():
    case = overlapping(REGATHERS, stage=3, accumulation=2)
    audited, unaudited = (check_streams(case, {"audit_every": every}, schedules=2)[0] for every in (1, 0))
    assert audited.problems == [] and audited.overlap == unaudited.overlap
    assert not any(each.accused for each in (audited.in_order, *audited.disturbed.values()))
