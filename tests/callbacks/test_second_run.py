"""A bad step is run again. That names the sample or the device, and changes nothing."""

import itertools
import json
import math
import os
import socket
import stat
from dataclasses import replace

import pytest
from helpers import SCRIPTS, on_ranks, run_command, train

import ds_gradfix
from ds_gradfix.callbacks import bad_steps, capture, forwards, second_run
from ds_gradfix.runtime.state import state_of
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import FAMILIES

CASE = Case(stage=2, clip=1.0, accumulation=2)
PARTITIONED = replace(CASE, stage=3, zero={"stage3_param_persistence_threshold": 10})
# Each fault has its verdict, rows and module, and a part of the text.
FAULTS = {
    "data": ("repeats", (2,), None, "row 2, from token position 3.\n  It first appears in the model's input."),
    "forward": ("repeats", (2,), "gate", "position 3.\n  It first appears in the forward of gate (Gate).\n  The same"),
    "loss": ("repeats", (2,), None, "position 3.\n  It first appears in the loss"),
    "once forward": ("transient", (), None, "in the forward of micro-batch 2."),
    "always forward": ("repeats", (0, 1, 2), "gate", "or the device of rank 1 (host"),
    "backward": ("repeats", (2,), "gate", "position 3.\n  It first appears in the backward of gate (Gate)."),
    "once backward": ("transient", (), None, "in the backward of micro-batch 2."),
    "always backward": ("repeats", (0, 1, 2), "gate", "or the device of rank 1"),
}


def incidents_of(case, faults, make=None, prepare=lambda engine: None):
    """Runs on each rank. It trains with and without the second run, and both must end on the same bits."""
    import planted_faults as planted

    bad_steps._QUIET_STEPS, ends = 0, []
    for disable in ("second-run", ()):
        ds_gradfix.apply(disable=disable, audit_every=1)
        engine = planted.build(case, (make or planted.Model)())
        call = prepare(engine)
        with captured_messages() as warnings:
            first, *incidents, last = (planted.take_step(engine, fault, call) for fault in (None, *faults, None))
        assert first is last is None
        assert [text for text in warnings if "was skipped" not in text] == []
        ends.append(planted.bits_of(engine))
    assert ends[0] == ends[1]
    return incidents


def alike_on_all_ranks(work, ranks=2):
    first, *others = run_ranks(work, ranks=ranks, seconds=240)
    assert all(other == first for other in others)
    return first


@pytest.mark.long
@pytest.mark.any_release
def test_each_planted_fault_gets_its_verdict_in_each_stage():
    runs = [
        (replace(CASE, stage=0), None),
        (replace(CASE, stage=1, precision="bf16"), False),
        (replace(CASE, precision="fp16", scale_window=100), True),
        (replace(PARTITIONED, precision="bf16"), True),
    ]

    def work():
        from planted_faults import Model

        found = []
        for case, reentrant in runs:
            # Under a falling loss scale, a NaN in the backward is an ordinary overflow.
            faults = [each for each in FAULTS if case.precision != "fp16" or "backward" not in each]
            found.append(dict(zip(faults, incidents_of(case, faults, lambda it=reentrant: Model(it)))))
        return found

    for (case, _), incidents in zip(runs, alike_on_all_ranks(work)):
        for fault, incident in incidents.items():
            *expected, text = FAULTS[fault]
            assert [incident.verdict, incident.rows, incident.module] == expected, (case, fault, incident)
            assert (incident.rank, incident.host, incident.micro_batch) == (1, socket.gethostname(), 2), (case, fault)
            assert text in incident.text and ("suspect" in incident.text) == (" " in fault), (case, incident.text)


def with_hook(hook, on="mix"):
    def make():
        from planted_faults import Model

        model = Model()
        model.get_submodule(on).register_forward_hook(hook(model))
        return model

    return make


def test_state_inside_and_outside_the_model_is_put_back():
    def stateful(model):
        import torch

        model.norm, model.cache, model.calls = torch.nn.BatchNorm1d(5), [], 0
        generator, outside, calls, seen = torch.Generator().manual_seed(0), torch.zeros(()), 0, []

        def hook(module, inputs, output):
            nonlocal calls
            calls, model.calls = calls + 1, model.calls + 1
            model.cache.append(None)
            seen.append(None)
            model.head.weight.data.mul_(0.99)
            count = calls + model.calls + len(model.cache) + len(seen) + outside.add_(1)
            return model.norm(output) + 0.01 * count * torch.rand(8, generator=generator)

        return hook

    case, faults = replace(CASE, stage=0), ["forward", "once forward"]
    sample, once = alike_on_all_ranks(lambda: incidents_of(case, faults, with_hook(stateful)))
    assert (sample.verdict, sample.rows) == ("repeats", (2,))
    assert once.verdict == "unknown" and "computes other values" in once.text and once.rank == 1


def test_a_sample_that_is_bad_only_in_one_state_is_not_blamed_on_the_device():
    def alternating(model):
        model.calls = 0

        def hook(module, inputs, output):
            model.calls += 1
            return output * (math.nan if model.calls == 4 else 1)

        return hook

    (incident,) = on_ranks(incidents_of, replace(CASE, ranks=1), [None], with_hook(alternating), ranks=1)
    assert incident.verdict == "unknown" and "have a state" in incident.text


def test_bad_data_in_an_attribute_is_not_blamed_on_the_device():
    def scaling(model):
        return lambda module, inputs, output: output * model.factors

    def feeding(bad_call):
        def prepare(engine):
            import torch

            calls = itertools.count(1)

            def call(*args, **kwargs):
                is_bad = next(calls) == bad_call and os.environ["RANK"] == "1"
                engine.module.factors = torch.rand(8) * (math.nan if is_bad else 1)
                return engine(*args, **kwargs)

            return call

        return prepare

    gone, there = alike_on_all_ranks(
        lambda: [incidents_of(CASE, [None], with_hook(scaling), feeding(call))[0] for call in (3, 4)]
    )
    assert gone.verdict == "unknown" and "computes other values" in gone.text
    assert there.verdict == "repeats" and "suspect the state that the model keeps, or" in there.text


def test_what_cannot_be_run_again_is_unknown_and_says_why():
    def summing(model):
        import torch

        return lambda module, inputs, output: torch.distributed.all_reduce(torch.ones(1))

    def calling_a_teacher(model):
        import torch

        teacher = torch.nn.Linear(8, 8)
        return lambda module, inputs, output: teacher(output)

    def scaling_by_a_stranger(model):
        import torch

        factor = torch.ones((), requires_grad=True)
        return lambda module, inputs, output: output * factor

    def with_little_room(engine):
        forwards.KeptStep.take_room = lambda step, size: step.backwards == 0

    def work():
        return [
            *incidents_of(PARTITIONED, ["forward"], with_hook(summing)),
            *incidents_of(CASE, ["forward"], with_hook(calling_a_teacher)),
            *incidents_of(CASE, ["backward"], with_hook(scaling_by_a_stranger)),
            *incidents_of(CASE, ["forward"], prepare=lambda engine: engine.module),
            *incidents_of(CASE, ["forward"], prepare=with_little_room),
        ]

    reasons = ["exchanges tensors", "no part of it", "no weight of its own", "no forward was recorded", "16 MiB"]
    incidents = alike_on_all_ranks(work)
    assert [(it.verdict, reason in it.text) for it, reason in zip(incidents, reasons)] == [("unknown", True)] * 5


@pytest.mark.any_release
def test_an_error_on_one_rank_cannot_hang_zero3():
    def work():
        import torch

        from ds_gradfix.callbacks.nan_trace import FirstBadPlace

        def fail(*args):
            raise torch.OutOfMemoryError("secret")

        found = []
        for method, fault in [("_see_forward", "forward"), ("see_weight_gradient", "backward")]:
            with pytest.MonkeyPatch.context() as patch:
                if os.environ["RANK"] == "1":
                    patch.setattr(FirstBadPlace, method, fail)
                found += incidents_of(replace(PARTITIONED, ranks=3), [fault])
        return found

    for incident in alike_on_all_ranks(work, ranks=3):
        assert incident.verdict == "unknown" and "raised OutOfMemoryError." in incident.text


def test_zero3_holds_few_weights_at_a_time():
    def work():
        from torch.multiprocessing.reductions import StorageWeakRef

        from ds_gradfix.compat import own_partition

        gather, storages, alive = own_partition.gathered_copy, [], []

        def counted(engine, param):
            alive.append(sum(not each.expired() for each in storages))
            storages.append(StorageWeakRef((whole := gather(engine, param)).untyped_storage()))
            return whole

        own_partition.gathered_copy = counted
        assert incidents_of(PARTITIONED, ["backward"])[0].verdict == "repeats"
        return len(alive), max(alive)

    gathers, most_alive = on_ranks(work)
    assert gathers > 20 and most_alive <= 2


def test_a_compiled_model_has_its_sample_named_but_never_its_device():
    def compile_model(engine):
        import torch

        head = engine.module.head
        head.forward = torch.compile(lambda hidden: hidden @ head.weight.T + head.bias, backend="eager")

    sample, once = on_ranks(incidents_of, CASE, ["forward", "once forward"], None, compile_model, seconds=240)
    assert (sample.verdict, sample.rows, sample.module) == ("repeats", (2,), "gate")
    assert once.verdict == "unknown" and "not compiled" in once.text


def test_it_declines_under_model_parallelism_and_under_observe():
    def work(case, settings):
        ds_gradfix.apply(**settings)
        return ds_gradfix.last_incident(train(replace(case, fault=InjectedFault(math.nan))).engine)

    for case in (FAMILIES["pipeline"], Case(stage=1, experts=2), Case(stage=1, tensor_parallel=2)):
        assert "under pipeline, tensor, sequence or expert" in on_ranks(work, case, {}).text
    static = Case(stage=2, precision="fp16", scale_window=None)
    assert on_ranks(work, static, {"observe": True}).text.startswith("Whether it repeats is unknown: the second run is")


def test_an_ordinary_overflow_starts_no_second_run_and_repeated_bad_steps_thin_out():
    def work():
        import planted_faults as planted

        ds_gradfix.apply()
        bad_steps._QUIET_STEPS, explain, steps = 5, second_run.SecondRun.explain, []
        second_run.SecondRun.explain = lambda self, step, losses: steps.append(step) or explain(self, step, losses)
        engine = planted.build(replace(CASE, precision="fp16", scale_window=100), planted.Model())
        assert planted.take_step(engine, "backward") is None and ds_gradfix.last_step(engine).skipped and not steps
        engine = planted.build(CASE, planted.Model())
        verdicts = [planted.take_step(engine, "forward").verdict for _ in range(14)]
        assert state_of(engine).audit.sibling(bad_steps.BadSteps).probe is None  # No trace has begun.
        return steps, verdicts[:4]

    assert alike_on_all_ranks(work) == ([1, 2, 4, 8, 13], ["repeats", "repeats", "unknown", "repeats"])


def test_the_capture_and_the_journal(tmp_path):
    folder, journal = tmp_path / "bad", tmp_path / "journal"

    def work():
        import planted_faults as planted

        ds_gradfix.apply(capture=folder, journal=journal)
        capture.MOST_FILES, engine = 2, planted.build(CASE, planted.Model())
        for _ in range(20):
            planted.take_step(engine)
        first = planted.take_step(engine, "forward")
        with captured_messages() as spikes:
            gains = iter([1, 1e4 if os.environ["RANK"] == "1" else 1])
            planted.take_step(engine, call=lambda *args, **kwargs: engine(*args, **kwargs) * next(gains))
        return first, spikes, planted.take_step(engine, "data")

    import torch

    first, (spike,), last = on_ranks(work)
    bad, spiked = sorted(folder.iterdir())
    assert first.text.endswith(f"as {bad}") and str(spiked) in spike and "skip_spikes" not in spike
    assert last.text.endswith("already holds 2 of them.")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder, bad, spiked)] == [0o700, 0o600, 0o600]
    saved, of_spike = (torch.load(each, weights_only=True) for each in (bad, spiked))
    assert [of_spike[key] for key in ("step", "verdict", "rank", "micro_batch")] == [22, "spike", 1, 2]
    assert saved["verdict"] == "repeats" and saved["forwards"][0]["args"][0][saved["rows"][0], 3] == 14

    (report,) = json.loads(run_command(SCRIPTS / "ds-gradfix", "report", journal, "--json").stdout)["engines"]
    assert [(it["step"], it["verdict"], it["rows"]) for it in report["incidents"]] == [
        (21, "repeats", [2]),
        (23, "repeats", [2]),
    ]
    assert "Step 21: It repeats on rank 1" in run_command(SCRIPTS / "ds-gradfix", "report", journal).stdout


def test_a_capture_that_cannot_be_written_costs_only_the_file(tmp_path):
    def work():
        ds_gradfix.apply(capture=tmp_path / "file")
        return incidents_of(CASE, ["forward"])

    (tmp_path / "file").touch()
    (incident,) = on_ranks(work)
    assert incident.verdict == "repeats" and "could not be saved" in incident.text
