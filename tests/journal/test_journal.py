"""What a journal holds, and what `ds-gradfix report` makes of it."""

import json
import math
import os
import shutil
import tracemalloc

import pytest
from helpers import all_warnings, build, on_ranks, run_python, train
from journals import VERSION_1, command, lines_of, record, write_journal
from maintenance.results import CONTROLS

import ds_gradfix
from ds_gradfix.verify.harness.ranks import RanksFailed
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios import CLIP

CASE = Case(stage=2, clip=CLIP, steps=5, fault=InjectedFault(math.nan))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return record(tmp_path_factory.mktemp("journal") / "new" / "run", CASE, layer_norms_every=2)


def test_what_it_holds(folder, release):
    start, *records = lines_of(folder)
    assert (start["version"], start["releases"]["deepspeed"], start["config"]["train_batch_size"]) == (1, release, 8)
    assert os.listdir(folder) == ["engine-1.jsonl"]
    steps = {kind: [each["step"] for each in records if each["type"] == kind] for kind in ("step", "layers", "warning")}
    assert steps == {"step": [1, 2, 3, 4, 5], "layers": [2, 4], "warning": [2]}
    for kind in ("fingerprints", "audit"):
        assert [each["step"] for each in records if each["type"] == kind] == [1, 3, 4]


def test_the_report(folder, capsys):
    code, text = command(capsys, "report", folder)
    assert code == 0 and len(text.splitlines()) < 10
    assert "1 nonfinite, in step 2" in text and "100% of the applied steps" in text and "3, no fault found" in text
    repairs = command(capsys, "report", folder, "--json")[1]["engines"][0]["repairs"]
    assert repairs == ({} if run_trial(CASE, None).problems == [] else {"nonfinite-skip": 1})


def test_only_the_json_lists_the_precautions(folder, tmp_path, capsys):
    start, step = lines_of(folder)[0], next(each for each in lines_of(folder) if each["type"] == "step")
    path = write_journal(tmp_path / "engine-1.jsonl", [{**start, "patches": {"precautions": ["overlap-comm"]}}, step])
    text = command(capsys, "report", path)[1]
    assert "ZeRO-2, fp32" in text and "none is known to have changed" in text and "overlap-comm" not in text
    assert command(capsys, "report", path, "--json")[1]["engines"][0]["precautions"] == ["overlap-comm"]


@pytest.mark.parametrize("name", ["zero2", "zero3", "unfused"])
def test_recording_changes_no_bit(name, tmp_path):
    everything = {"journal": str(tmp_path), "layer_norms_every": 1, "skip_spikes": 10}
    plain, recorded = (run_trial(CONTROLS[name], plugin) for plugin in ({}, everything))
    assert (recorded.digest, recorded.problems, recorded.warnings) == (plain.digest, [], [])


def test_it_survives_a_kill_and_goes_on_after_a_resume(tmp_path, capsys):
    case, path = Case(stage=2, steps=2), tmp_path / "run" / "engine-1.jsonl"

    def killed():
        ds_gradfix.apply(journal=path.parent)
        (trainee := train(case)).engine.save_checkpoint(str(tmp_path))
        for step in (2, 3):
            trainee.step(step)
        os.kill(os.getpid(), 9)

    def resumed():
        ds_gradfix.apply(journal=path.parent)
        (trainee := build(case)).engine.load_checkpoint(str(tmp_path))
        trainee.step(2)

    with pytest.raises(RanksFailed):
        on_ranks(killed, ranks=1)
    path.write_bytes(path.read_bytes() + b'{"type":"step","st')
    (summary,) = command(capsys, "report", path.parent, "--json")[1]["engines"]
    assert (summary["steps"], summary["is_torn"]) == (4, True)
    on_ranks(resumed, ranks=1)
    (summary,) = command(capsys, "report", path.parent, "--json")[1]["engines"]
    assert [summary[key] for key in ("steps", "resumed_at", "repeated_steps", "is_torn")] == [3, [2], 2, False]


def test_two_engines_are_kept_apart(tmp_path, capsys):
    def work():
        ds_gradfix.apply(journal=tmp_path)
        return [train(Case(stage=stage, steps=stage)) for stage in (1, 2)] and None

    on_ranks(work)
    assert [each["steps"] for each in command(capsys, "report", tmp_path, "--json")[1]["engines"]] == [1, 2]
    code, text = command(capsys, "diff", tmp_path, tmp_path)
    assert code == 2 and "has 2 engines. Name the file of one" in text


def test_a_full_disk_costs_one_warning(tmp_path):
    (tmp_path / "engine-1.jsonl").symlink_to("/dev/full")
    (text,) = all_warnings(train, Case(stage=2), settings={"journal": tmp_path, "strict": True})
    assert "No space left on device" in text and "Training goes on" in text


def test_a_finding_is_recorded_before_strict_raises(tmp_path, capsys):
    def work():
        ds_gradfix.apply(journal=tmp_path, strict=True, disable=["weight-edits"])
        (trainee := build(Case(stage=2))).model.head.weight.data.add_(1)
        trainee.step(0)

    with pytest.raises(RanksFailed, match="strict"):
        on_ranks(work)
    code, text = command(capsys, "report", tmp_path)
    assert code == 1 and "Audit of step 1: before the step" in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{oops", "is not JSON"),
        (b"\xff\xfe\xfd", "is not JSON"),
        (b"[1]", "not a record"),
        (b'{"type": "step", "step": "2"}', "no usable step"),
        (b'{"type": "layers", "step": 2, "norms": {"a": [1]}}', "the layers record has no usable norms"),
        (b'{"type": "start", "version": 2}', "has version 2"),
    ],
)
def test_a_damaged_line_is_named(line, cause, folder, tmp_path, capsys):
    lines = (folder / "engine-1.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "engine-1.jsonl").write_bytes(b"".join([*lines[:4], line + b"\n", *lines[4:]]))
    for arguments in (["report", tmp_path], ["diff", folder, tmp_path]):
        code, text = command(capsys, *arguments)
        assert code == 2 and "engine-1.jsonl, line 5" in text and cause in text


def test_a_missing_journal_says_how_to_get_one(tmp_path, capsys):
    assert "does not exist" in command(capsys, "report", tmp_path / "nothing")[1]
    code, text = command(capsys, "report", tmp_path)
    assert code == 2 and "DS_GRADFIX_JOURNAL" in text


def test_a_journals_text_cannot_steer_the_terminal_or_the_plot(folder, tmp_path, capsys):
    text = (
        (folder / "engine-1.jsonl").read_text().replace('"Model"', '"\\u001b[2J$\\\\frac$"').replace("head", "$\\\\x$")
    )
    (tmp_path / "engine-1.jsonl").write_text(text)
    code, text = command(capsys, "report", tmp_path, "--plot", tmp_path / "plot.png")
    assert code == 0 and "\x1b" not in text and "\\x1b[2J$\\frac$" in text
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_neither_command_imports_torch(folder):
    code = f"from ds_gradfix.cli import main; main(['report', {str(folder)!r}]); main(['diff', *[{str(folder)!r}] * 2])"
    run_python(f"{code}; import sys; assert not {{'torch', 'deepspeed', 'numpy'}} & set(sys.modules)")


def test_a_long_journal_is_streamed(folder, tmp_path, capsys):
    shutil.copy(folder / "engine-1.jsonl", tmp_path)
    step = next(each for each in lines_of(folder) if each["type"] == "step")
    with (tmp_path / "engine-1.jsonl").open("a") as file:
        file.writelines(json.dumps({**step, "step": number}) + "\n" for number in range(6, 10001))
    command(capsys, "diff", folder, folder)  # This keeps the imports out of the measurement.
    tracemalloc.start()
    try:
        results = [command(capsys, *arguments, tmp_path, "--json")[1] for arguments in (["report"], ["diff", tmp_path])]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert results[0]["engines"][0]["steps"] == results[1]["last_step"] == 10000 and peak < 1e6


def test_version_1_stays_readable(folder, capsys):
    """That folder was written by the first release with a journal. Never rewrite it."""
    (summary,) = command(capsys, "report", VERSION_1, "--json")[1]["engines"]
    assert (summary["steps"], summary["skipped"], summary["audits"]) == (2, {"nonfinite": 1}, 1)
    assert command(capsys, "diff", VERSION_1, folder, "--steps", 2)[0] == 0
