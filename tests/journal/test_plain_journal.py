"""The journal of a run without DeepSpeed records facts, and cannot hang or stop the script."""

import contextlib
import json
import os
import pickle
import signal

import pytest
from helpers import on_ranks
from journals import lines_of, summaries_of

import ds_gradfix
from ds_gradfix.callbacks.plain_recorder import PlainRecorder
from ds_gradfix.integrations import plain_journal
from ds_gradfix.journal import data
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks


@pytest.fixture(scope="module", autouse=True)
def imported_once():
    prepare_cpu()
    trial.import_libraries(FrameworkJob("accumulate"))


class Loop:
    """Its gradient is (3, 4) for the weight, and 12 for the bias."""

    def __init__(self, journal, make_optimizer=None, **settings):
        import accelerate
        import torch

        ds_gradfix.apply(journal=journal, **settings)
        self.accelerator, self.layer = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1)
        optimizer = (make_optimizer or torch.optim.SGD)(self.layer.parameters(), 0.1)
        self.model, self.optimizer = self.accelerator.prepare(self.layer, optimizer)
        self.inputs, self.rank = torch.tensor([[3 / 12, 4 / 12]]), int(os.environ["RANK"])

    def backward(self, model=None):
        self.optimizer.zero_grad()
        self.accelerator.backward(loss := 12 * (model or self.model)(self.inputs).sum())
        return loss

    def train(self, steps, model=None):
        for _ in range(steps):
            self.backward(model)
            self.optimizer.step()


def records_of(kind, journal):
    return [each for each in lines_of(journal) if each["type"] == kind]


@pytest.mark.parametrize("way", ["no_sync", "join", "past the wrapper"])
def test_ranks_may_take_uneven_steps(way, tmp_path):
    def work():
        import torch

        loop = Loop(tmp_path, audit_every=1)
        contexts = {"no_sync": loop.model.no_sync, "join": loop.model.join, "past the wrapper": contextlib.nullcontext}
        with contexts[way]():
            loop.train(3 - loop.rank, loop.layer if way == "past the wrapper" else None)
        torch.distributed.barrier()

    run_ranks(work, seconds=60)
    assert [each["data"] for each in records_of("fingerprints", tmp_path)] == [None] * 3


def test_the_journal_may_be_on_for_one_rank_only(tmp_path):
    run_ranks(lambda: Loop(tmp_path if os.environ["RANK"] == "0" else None).train(4), seconds=60)
    assert len(records_of("step", tmp_path)) == 4


@pytest.mark.parametrize("loader", [0, 1])
def test_one_rank_loads_alone_and_all_train_on(loader, tmp_path):
    def work():
        (loop := Loop(tmp_path, audit_every=5)).train(3)
        loop.accelerator.save_state(tmp_path / "saved")
        loop.train(1)
        if loop.rank == loader:
            loop.accelerator.load_state(tmp_path / "saved")
        loop.train(8)

    run_ranks(work, seconds=60)
    last = records_of("fingerprints", tmp_path)[-1]
    assert last["step"] == 10 and last["data"] is not None


FAULTS = [
    (plain_journal, "describe_run"),
    (plain_journal, "write_origins"),
    (plain_journal._Journals, "load_origins"),
    (data.InputFingerprint, "see"),
    (data.InputFingerprint, "table"),
    (PlainRecorder, "before_update"),
    (PlainRecorder, "note_clipping"),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[1])
def test_a_failure_on_one_rank_costs_one_warning(fault, tmp_path):
    def work():
        if os.environ["RANK"] == "0":
            setattr(*fault, lambda *args: 1 / 0)
        with captured_messages() as warnings:
            (loop := Loop(tmp_path, audit_every=1)).backward()
            loop.accelerator.clip_grad_norm_(loop.model.parameters(), 1)
            loop.optimizer.step()
            loop.accelerator.save_state(tmp_path / "saved")
            loop.train(1)
            loop.accelerator.load_state(tmp_path / "saved")
            loop.train(2)
        return warnings

    (said,), quiet = run_ranks(work, seconds=60)
    assert said.startswith("The journal failed on rank 0, and is off (ZeroDivisionError") and quiet == []


def test_an_exception_from_a_signal_handler_reaches_the_script(tmp_path):
    def work():
        def leave(number, frame):
            raise TimeoutError("preempted")

        signal.signal(signal.SIGTERM, leave)
        PlainRecorder.before_update = lambda *args: signal.raise_signal(signal.SIGTERM)
        with pytest.raises(TimeoutError, match="preempted"):
            Loop(tmp_path).train(1)

    on_ranks(work, ranks=1)


@pytest.mark.parametrize(
    ("clip", "norms"),
    [
        (lambda loop: None, [13, 13]),
        (lambda loop: loop.accelerator.clip_grad_norm_(loop.model.parameters(), 2), [13, 2]),
        (lambda loop: loop.accelerator.clip_grad_norm_(loop.model.parameters(), 6, float("inf")), [None, 6.5]),
        (lambda loop: loop.accelerator.clip_grad_norm_(loop.layer.bias, 0), [None, 5]),
    ],
    ids=["none", "whole", "another norm", "a part"],
)
def test_the_norms_are_those_of_the_whole_gradient(clip, norms, tmp_path):
    def work():
        (loop := Loop(tmp_path)).backward()
        clip(loop)
        loop.optimizer.step()

    on_ranks(work, ranks=1)
    (step,) = records_of("step", tmp_path)
    assert [step["grad_norm_pre_clip"], step["grad_norm_post_clip"]] == [each and pytest.approx(each) for each in norms]


@pytest.mark.parametrize("way", ["closure", "own step"])
def test_a_step_whose_gradient_is_not_seen_is_not_called_skipped(way, tmp_path):
    def work():
        loop = Loop(tmp_path)
        if way == "own step":
            loop.optimizer.optimizer.step = lambda closure: closure()
        loop.optimizer.step(loop.backward)

    on_ranks(work, ranks=1)
    assert [(each["skip_reason"], each["grad_norm_pre_clip"]) for each in records_of("step", tmp_path)] == [
        (None, None)
    ]


def test_tf32_a_token_among_the_optimizers_defaults_and_a_pickle(tmp_path):
    def work():
        import torch

        loop = Loop(tmp_path)
        pickle.loads(pickle.dumps(loop.accelerator))
        loop.optimizer.defaults["token"] = "S3CRET"
        loop.backward()
        torch.nn.Parameter.is_cuda = True
        if hasattr(torch.backends, "fp32_precision"):
            torch.backends.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("high")
        loop.optimizer.step()

    on_ranks(work, ranks=1)
    (start,) = records_of("start", tmp_path)
    assert (start["run"]["precision"], start["config"]["lr"]) == ("tf32", 0.1) and "S3CRET" not in json.dumps(start)


@pytest.mark.any_stack
@pytest.mark.parametrize("loop", ["trainer", "accumulate"])
def test_a_resume_in_another_process_continues_the_journal(loop, tmp_path, capsys):
    job = FrameworkJob(loop, resume_at=2)
    trial.import_libraries(job)

    def work(**how):
        from ds_gradfix.verify.frameworks import loops, workload

        ds_gradfix.apply(journal=tmp_path / "run")
        loops.scratch_folder = lambda: tmp_path
        loops.train(job, None, workload.language_model(job) if loop == "trainer" else workload.Bigrams(), **how)

    run_ranks(lambda: work(save=True), seconds=90)
    run_ranks(lambda: work(resume=True), seconds=90)
    assert [(each["steps"], each["resumed_at"]) for each in summaries_of(capsys, tmp_path / "run")] == [(3, [2])]


@pytest.mark.any_stack
def test_a_second_training_of_one_trainer_does_not_replace_the_first(tmp_path, capsys):
    job = FrameworkJob()
    trial.import_libraries(job)

    def work():
        from ds_gradfix.verify.frameworks import loops, workload

        ds_gradfix.apply(journal=tmp_path)
        loops.train(job, None, workload.language_model(job)).owner.train()

    run_ranks(work, seconds=90)
    assert [(each["steps"], each["repeated_steps"]) for each in summaries_of(capsys, tmp_path)] == [(3, 0), (3, 0)]
