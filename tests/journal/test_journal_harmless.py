"""With the journal, layer norms and spikes on, a script that works on stock DeepSpeed works the same."""

import math
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import on_ranks
from journals import lines_of

import ds_gradfix
from ds_gradfix.journal.writer import Writer
from ds_gradfix.settings import Settings
from ds_gradfix.step import StepRecord
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case


def engine_with_recorders(journal, case=None, **settings):
    ds_gradfix.apply(**{"journal": journal, "layer_norms_every": 4, "audit_every": 5, **settings})
    return probe.build(case or Case(stage=0), probe.make_model((2,)))


def train(engine, gains):
    reasons = []
    for gain in gains:
        probe.train(engine, [[0.1 * gain]])
        reasons.append(ds_gradfix.last_step(engine).skip_reason)
    return reasons


def steps_with(kind, journal):
    return [each["step"] for each in lines_of(journal) if each["type"] == kind]


@pytest.mark.long
@pytest.mark.parametrize("skip_spikes", [0, 10])
@pytest.mark.parametrize("loader", [0, 1])
def test_one_rank_loads_alone_and_all_train_on(loader, skip_spikes, tmp_path):
    def work():
        engine = engine_with_recorders(tmp_path, skip_spikes=skip_spikes)
        train(engine, [1] * 21)
        engine.save_checkpoint(str(tmp_path))
        train(engine, [1] * 2)
        if probe.rank() == loader:
            engine.load_checkpoint(str(tmp_path))
        return train(engine, [1, 1e4, *[1] * 12])

    assert run_ranks(work, seconds=60) == [[None, "spike" if skip_spikes else None, *[None] * 12]] * 2
    assert len(steps_with("step", tmp_path)) == 37 and len(steps_with("layers", tmp_path)) == 9


def test_a_load_of_nothing_leaves_the_recent_norms(tmp_path):
    def work():
        train(engine := engine_with_recorders(tmp_path, skip_spikes=10), [1] * 21)
        engine.load_checkpoint(str(tmp_path / "nothing"))
        return train(engine, [1e4])

    assert run_ranks(work, seconds=60) == [["spike"]] * 2


def test_a_level_that_a_load_has_brought_is_no_spike(tmp_path):
    def work():
        (engine := engine_with_recorders(tmp_path, skip_spikes=10)).save_checkpoint(str(tmp_path))
        train(engine, [1] * 21)
        engine.load_checkpoint(str(tmp_path))
        with captured_messages() as warnings:
            return train(engine, [1e4] * 2), warnings

    assert run_ranks(work, seconds=60) == [([None, None], [])] * 2


def test_replicas_train_apart_for_uneven_steps_and_then_together(tmp_path):
    def work():
        train(engine := engine_with_recorders(tmp_path, skip_spikes=10), [1] * 25)
        engine.enable_backward_allreduce = False
        train(engine, [1 + 1e4 * probe.rank()] * (6 + 3 * probe.rank()))
        engine.enable_backward_allreduce = True
        return train(engine, [1e4, *[1] * 8])

    assert run_ranks(work, seconds=60) == [["spike", *[None] * 8]] * 2
    assert steps_with("step", tmp_path) == list(range(1, 41))


@pytest.mark.parametrize("method", ["open", "write_text"])
def test_an_os_error_from_a_signal_handler_is_not_taken_for_the_disks(method, tmp_path):
    def work():
        def leave(*_):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            raise TimeoutError("preempted")

        engine, original = engine_with_recorders(tmp_path, Case(stage=0, ranks=1)), getattr(Path, method)

        def interrupted(path, *args, **kwargs):
            if path.name.startswith(("engine-1.jsonl", "ds_gradfix_journal.json")):
                setattr(Path, method, original)
                signal.raise_signal(signal.SIGTERM)
            return original(path, *args, **kwargs)

        signal.signal(signal.SIGTERM, leave)
        setattr(Path, method, interrupted)
        with pytest.raises(TimeoutError, match="preempted"):
            train(engine, [1])
            engine.save_checkpoint(str(tmp_path))

    on_ranks(work, ranks=1)


def test_the_largest_learning_rate_is_recorded_unless_one_is_no_number(tmp_path):
    import torch

    writer, record = Writer(Settings(journal=str(tmp_path))), StepRecord(1, 1.0, 1.0, 0.0, False, 1.0)
    writer.start(None, {}, {}, {})
    for second in (torch.tensor(2.0), math.sqrt):
        writer.note_learning_rate(SimpleNamespace(param_groups=[{"lr": 0.5}, {"lr": second}]))
        writer.write_step(record, None)
    assert [each["rate"] for each in lines_of(tmp_path)[1:]] == [2, None]


@pytest.mark.parametrize("switch", ["older", "newer", "off"])
def test_tf32_is_recorded(switch, tmp_path):
    def work():
        import torch

        torch.nn.Parameter.is_cuda = True
        if switch == "newer" and hasattr(torch.backends, "fp32_precision"):
            torch.backends.fp32_precision = "tf32"
        elif switch != "off":
            torch.set_float32_matmul_precision("high")
        train(engine_with_recorders(tmp_path, Case(stage=2, ranks=1)), [1])

    on_ranks(work, ranks=1)
    assert lines_of(tmp_path)[0]["run"]["precision"] == ("fp32" if switch == "off" else "tf32")
