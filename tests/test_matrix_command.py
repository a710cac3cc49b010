"""The commands that measure the matrices can add a release, and do not forget a failure."""

import shutil
import sys

import matrix as release_command
import pytest
import stack_matrix as stack_command
from helpers import ROOT, run_command
from maintenance import matrix, stack_matrix
from maintenance.matrix import Row
from maintenance.stacks import listed_stacks

CONTROL = "control/zero2"
FAILURE = Row("right", "", "changed", "earlier")


@pytest.fixture
def checkout(tmp_path):
    for name in ("ds_gradfix", "scripts", "patches", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def run_matrix(checkout, *arguments):
    return run_command(sys.executable, "scripts/matrix.py", *arguments, cwd=checkout, PYTHONPATH=str(checkout))


@pytest.mark.slow
def test_a_release_that_is_not_listed_yet_is_measured_as_a_listed_one(checkout, release):
    listed, results = checkout / "ds_gradfix" / "tested_releases.txt", checkout / f"patches/results/{release}.csv"
    listed.write_text(listed.read_text().replace(f"{release}\n", ""))
    done = run_matrix(checkout, release, "--redo", CONTROL)
    assert matrix.read_results(results)[CONTROL][:3] == ("right", "", "right"), done.stdout
    assert release in listed.read_text().split()


def test_a_failure_stays_on_record_and_keeps_its_release_off_the_list(checkout, release):
    listed, results = checkout / "ds_gradfix" / "tested_releases.txt", checkout / f"patches/results/{release}.csv"
    listed.write_text(listed.read_text().replace(f"{release}\n", ""))
    matrix.write_results(results, {**matrix.read_results(results), CONTROL: FAILURE})
    done = run_matrix(checkout, release)
    assert done.returncode == 1 and f"{release} {CONTROL}: changed" in done.stdout
    assert matrix.read_results(results)[CONTROL] == FAILURE and release not in listed.read_text().split()


def test_a_failure_is_measured_again_on_request(release):
    stored = {CONTROL: FAILURE, "control/zero3": Row("right", "", "right")}
    assert list(release_command.results_to_keep(release, stored, ["failed"])) == ["control/zero3"]


def test_the_matrix_of_stacks_keeps_its_failures_too(tmp_path, monkeypatch):
    stack = listed_stacks()[-1]
    name, *_ = matrix.read_results(stack_matrix.path_of(stack))
    monkeypatch.setattr(stack_matrix, "RESULTS", tmp_path)
    matrix.write_results(stack_matrix.path_of(stack), {name: FAILURE})
    assert stack_command.results_to_keep(stack, redo=False, redo_stale=False, redo_failed=False) == {name: FAILURE}
    assert stack_command.results_to_keep(stack, redo=False, redo_stale=False, redo_failed=True) == {}
