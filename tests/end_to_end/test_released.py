"""A program that follows the docs of a release goes on working, and what a release has stored opens whole."""

import json
import shutil

import pytest
from helpers import ROOT, on_ranks
from journals import lines_of
from released_program import command, train, train_with_accelerate, without_training

from ds_gradfix.verify.harness.plugin import captured_messages

STORED = ROOT / "tests" / "release-047412b"
WITHOUT_OUR_FILES = ROOT / "tests" / "release-1376edb"  # That release wrote nothing beside a checkpoint.
THEN = json.loads((STORED / "seen.json").read_text())
# CHANGELOG.md announces that these two integrations and two patches are gone.
for status in (THEN["status"], THEN["run"]["status"]):
    del status["integrations"]["yaml-norm"], status["integrations"]["accelerate-norm"]
    del status["patches"]["zero1-leftovers"], status["patches"]["tiled-zero2"]


def assert_holds_all_of(old, new, path=""):
    """Every key is still there, with a value of the same kind."""
    assert old is None or type(new) is type(old), path
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{path}.{key}"
            assert_holds_all_of(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list) and old:
        assert_holds_all_of(old[0], new[0], f"{path}[0]")


def with_warnings(work, *args):
    with captured_messages() as warnings:
        return work(*args), warnings


def test_its_program_sees_the_same_keys_and_makes_the_same_updates():
    def mistakes(seen):
        return [(each["kind"], each["key"], each["fails"]) for each in seen["check"]["mistakes"]]

    now = json.loads(json.dumps({**without_training(), "run": on_ranks(train, True)}))
    assert_holds_all_of(THEN, now)
    assert (now["check"]["code"], mistakes(now)) == (1, mistakes(THEN))
    assert now["read_config"]["config"] == THEN["read_config"]["config"]
    assert now["run"]["weights"] == pytest.approx(THEN["run"]["weights"], abs=1e-6)
    for record in ("step", "layer_norms"):
        for name, value in THEN["run"][record].items():
            assert now["run"][record][name] == (pytest.approx(value, rel=1e-5) if isinstance(value, float) else value)


@pytest.mark.parametrize("plugin", [False, True])
@pytest.mark.parametrize("folder", [STORED, WITHOUT_OUR_FILES], ids=lambda folder: folder.name)
def test_its_checkpoint_resumes_whole(folder, plugin):
    assert on_ranks(train, plugin, str(folder))["weights"] == pytest.approx(THEN["run"]["weights"], abs=1e-6)


def test_the_files_beside_its_checkpoint_are_read(tmp_path):
    seen, warnings = on_ranks(with_warnings, train, True, str(STORED), str(tmp_path))
    assert "resume" in seen["passed_at_load"] and warnings == []
    then, now = (
        json.loads((folder / "ds_gradfix_norms.json").read_text())["norms"]
        for folder in (STORED / "global_step2", tmp_path / "global_step3")
    )
    assert len(then) == 2 and now[:-1] == then


def test_its_count_of_an_accelerate_loops_steps_is_read(tmp_path):
    state, journal = tmp_path / "state", tmp_path / "journal"
    on_ranks(train_with_accelerate, None, 3, None, state)
    shutil.copy(STORED / "ds_gradfix_steps.json", state)
    _, warnings = on_ranks(with_warnings, train_with_accelerate, journal, 1, state)
    assert [each["step"] for each in lines_of(journal) if each["type"] == "step"] == [4] and warnings == []


def test_its_way_to_call_the_stream_checker():
    from ds_gradfix.verify.scenarios.streams import overlapping
    from ds_gradfix.verify.streams.check import check_streams

    assert [report.problems for report in check_streams(overlapping(), plugin={})] == [[], []]


def test_its_journal_is_read_whole_and_agrees_with_a_run_of_today(tmp_path, monkeypatch):
    then = json.loads((STORED / "seen_in_journal.json").read_text())
    monkeypatch.chdir(STORED)
    now = {"report": command("report", "journal"), "diff": command("diff", "journal", "journal")}
    assert_holds_all_of(then, now)
    for key in ("steps", "skipped", "clipped", "audits", "findings"):
        assert now["report"]["engines"][0][key] == then["report"]["engines"][0][key]
    monkeypatch.setenv("DS_GRADFIX_JOURNAL", str(tmp_path))
    on_ranks(train, True)
    compared = command("diff", "journal", str(tmp_path))
    assert (compared["code"], compared["fingerprinted_steps"]) == (0, then["diff"]["fingerprinted_steps"])
