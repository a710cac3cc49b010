"""The command that measures the matrices runs only what it must, can add a release, and does not forget a failure."""

import json
import shutil
import sys
from dataclasses import replace

import matrix as command
import pytest
from helpers import ROOT, run_command
from maintenance import matrix, results
from maintenance.measuring import judge, measure, stock_row
from maintenance.results import (
    BY_ID,
    MatrixTarget,
    Row,
    Stock,
    definition_of,
    read_results,
    scenarios_on,
    write_results,
)

from ds_gradfix.verify.harness.outcome import Outcome, Problem, RankError
from ds_gradfix.verify.scenarios import STACK_SCENARIOS, Scenario

CONTROL, REPAIR = BY_ID["control/zero2"], BY_ID["autocast-clip/zero2"]
FAILURE = Row(Stock("right"), "", "changed")
WRONG = Outcome([Problem("update", "")])
NEWEST = results.all_targets()[0]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("ds_gradfix", "scripts", "patches"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.setattr(results, "FOLDER", tmp_path / "patches" / "results")
    return tmp_path


def run_matrix(checkout, *arguments):
    return run_command(sys.executable, "scripts/matrix.py", *arguments, cwd=checkout, PYTHONPATH=str(checkout))


def unlist(checkout, release):
    listed = checkout / "ds_gradfix" / "tested_releases.txt"
    listed.write_text(listed.read_text().replace(f"{release}\n", ""))
    return listed


@pytest.mark.slow
def test_a_release_that_is_not_listed_yet_is_measured_as_a_listed_one_and_then_listed(checkout, release):
    listed, target = unlist(checkout, release), MatrixTarget(release)
    write_results(target, {name: row for name, row in read_results(target).items() if name != CONTROL.id})
    done = run_matrix(checkout, release)
    row = read_results(target)[CONTROL.id]
    assert (done.returncode, row.stock.verdict, row.patched) == (0, "right", "right"), done.stdout + done.stderr
    assert f"{release}: measured 1\n" in done.stdout and release in listed.read_text().split()
    (keys,) = (path.relative_to(ROOT) for path in (ROOT / "ds_gradfix").rglob("config_keys.txt"))
    assert (checkout / keys).read_text() == (ROOT / keys).read_text()


def test_a_failure_stays_on_record_and_keeps_its_release_off_the_list(checkout, release):
    listed, target = unlist(checkout, release), MatrixTarget(release)
    write_results(target, {**read_results(target), CONTROL.id: FAILURE})
    done = run_matrix(checkout, release)
    assert done.returncode == 1 and f"{release} {CONTROL.id}: changed" in done.stdout
    assert read_results(target)[CONTROL.id] == FAILURE and release not in listed.read_text().split()


@pytest.mark.parametrize("target", [NEWEST, results.pinned_targets()[-1]], ids=str)
def test_a_failure_is_measured_again_only_on_request(checkout, target):
    name = scenarios_on(target)[0].id
    write_results(target, {**read_results(target), name: FAILURE})
    assert (command.ids_to_measure(target, []), command.ids_to_measure(target, ["failed"])) == ([], [name])


def test_a_changed_scenario_loses_its_own_rows_and_no_others(checkout, monkeypatch):
    before = read_results(NEWEST)
    changed = replace(REPAIR, case=replace(REPAIR.case, steps=7))
    monkeypatch.setitem(results._DEFINITIONS, REPAIR.id, definition_of(changed))
    assert set(before) - set(read_results(NEWEST)) == {REPAIR.id}
    assert command.ids_to_measure(NEWEST, []) == [REPAIR.id]


def test_a_definition_follows_the_run_and_not_its_labels():
    assert definition_of(replace(REPAIR, name="other", proves="other", runs_on=(">=1",))) == definition_of(REPAIR)
    framework = STACK_SCENARIOS[0]
    assert definition_of(replace(framework, job=replace(framework.job, epochs=9))) != definition_of(framework)


def measured(monkeypatch, scenario, stored, stock, patched):
    """The row, and how often stock has run for it."""
    plugins = []
    monkeypatch.setattr(
        Scenario, "run", lambda _, plugin: plugins.append(plugin) or (stock, patched)[plugin is not None]
    )
    return measure(scenario, stored, lacks_proof=False), plugins.count(None)


def crash(text, folder="/one/machine"):
    return Outcome([Problem("crash", text)], rank_errors=[RankError(text, f"{folder}/deepspeed/engine.py:step")])


@pytest.mark.parametrize(
    ("scenario", "stock", "patched", "verdict"),
    [
        (REPAIR, WRONG, Outcome(), "right"),
        (REPAIR, WRONG, WRONG, "wrong"),
        (REPAIR, Outcome(), crash("KeyError"), "crash"),
        (REPAIR, crash("KeyError: 1"), crash("KeyError: 2", "/another"), "crash"),
        (CONTROL, Outcome(digest="a"), Outcome(digest="a"), "right"),
        (CONTROL, Outcome(digest="a"), Outcome(digest="a", warnings=["Something"]), "false alarm"),
    ],
)
def test_a_stored_row_spares_the_run_of_stock(monkeypatch, scenario, stock, patched, verdict):
    stored = stock_row(scenario, stock)
    assert measured(monkeypatch, scenario, stored, stock, patched) == (Row(stored, "", verdict), 0)


@pytest.mark.parametrize(
    ("stored", "here", "other", "failure"),
    [
        (Outcome(digest="elsewhere"), Outcome(digest="a"), Outcome(digest="b"), "changed"),
        (crash("OSError"), crash("KeyError"), crash("TypeError"), "other error"),
    ],
)
def test_other_bits_or_another_error_are_held_against_stock_on_this_machine(monkeypatch, stored, here, other, failure):
    stored, fresh = stock_row(CONTROL, stored), stock_row(CONTROL, here)
    assert measured(monkeypatch, CONTROL, stored, here, here) == (Row(fresh, "", here.verdict), 1)
    row, _ = measured(monkeypatch, CONTROL, stored, here, other)
    assert row.patched == failure and matrix.is_failure(row)


def test_a_warning_about_a_run_that_is_right_is_a_failure():
    assert judge(REPAIR, Outcome(reported=[REPAIR.patch]), Stock("right")) == "false alarm"


def test_only_a_whole_run_without_a_failure_is_stamped_and_it_goes_on_where_it_stopped(checkout, monkeypatch):
    stamp, ran = checkout / "patches" / "results" / "stamp.json", []
    before = stamp.read_text()
    for module in (command, command.matrix_pages):
        monkeypatch.setattr(module, "ROOT", checkout)
    monkeypatch.setattr(results, "STAMP", stamp)
    monkeypatch.setattr(command, "install_stack", lambda stack: None)
    monkeypatch.setattr(command, "install_release", lambda release: None)
    monkeypatch.setattr(command, "committed_code", lambda: "abc1234")
    monkeypatch.setattr(sys, "argv", ["matrix.py", "--redo", "all"])
    monkeypatch.setattr(command, "run_worker", lambda target, ids, stock_too: target != NEWEST)
    assert (command.main(), stamp.read_text()) == (1, before)
    monkeypatch.setattr(command, "run_worker", lambda target, ids, stock_too: not ran.append((target, len(ids))))
    assert (command.main(), ran) == (0, [(NEWEST, len(scenarios_on(NEWEST)))])
    assert json.loads(stamp.read_text())["commit"] == "abc1234"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--redo", "gas-scalling"], "gas-scalling"), (["../newest"], "../newest"), (["--stock"], "needs --redo")],
)
def test_unusable_input_is_refused_by_name(monkeypatch, capsys, arguments, cause):
    monkeypatch.setattr(sys, "argv", ["matrix.py", *arguments])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert cause in capsys.readouterr().err
