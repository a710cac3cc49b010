"""CI reaches every test, and excuses only the failures that it knows."""

import functools
import shlex
import sys

import pytest
from helpers import ROOT, run_command
from maintenance.ci import JOBS, TURNS, runs_of, turn_of

from ds_gradfix.verify.harness.outcome import Outcome, Problem, failed_outcome, fails_as_stock
from ds_gradfix.verify.harness.ranks import RanksFailed, RanksHung, run_ranks, scratch_folder

CYCLE = {run for turn in range(TURNS) for run in runs_of(turn)}


@functools.cache
def collected(arguments):
    done = run_command(sys.executable, "-m", "pytest", "--collect-only", "-q", *shlex.split(arguments))
    assert done.returncode == 0, done.stdout
    return {line for line in done.stdout.splitlines() if "::" in line}


@pytest.mark.slow
def test_a_cycle_reaches_every_test_but_those_that_compile():
    on_the_pinned_versions = [run for run in CYCLE if "--deepspeed" not in run and "--stack" not in run]
    assert set().union(*map(collected, on_the_pinned_versions)) == collected("-m 'not compiles'")


@pytest.mark.slow
def test_the_shares_of_an_older_release_reach_its_tests_and_each_has_the_proofs():
    arguments = "tests/patches/test_scenarios.py -m any_release --deepspeed 0.15.4"
    proofs = {test for test in collected(arguments) if "test_stock_is_wrong_and_this_patch_is_the_cure" in test}
    first, second = (collected(f"{arguments} --share {share}/2") for share in (1, 2))
    assert first | second == collected(arguments) and first & second == proofs != set()


@pytest.mark.parametrize("job", [job for job in JOBS if job.shares > 1], ids=lambda job: job.arguments)
def test_a_cycle_has_every_share_of_a_job(job):
    assert {f"{job.arguments} --share {share + 1}/{job.shares}" for share in range(job.shares)} <= CYCLE


def test_the_turn_follows_the_sources_and_needs_no_history(tmp_path):
    (tmp_path / "tests").mkdir()

    def turn_with(name, text):
        (tmp_path / "tests" / name).write_text(text)
        return turn_of(tmp_path)

    assert {turn_with("test_it.py", f"# {edit}") for edit in range(300)} == set(range(TURNS))
    assert len({turn_with("test_it.pyc", str(edit)) for edit in range(10)}) == 1


def test_the_printed_turn_repeats_the_runs():
    drawn = run_command(sys.executable, "scripts/ci_runs.py")
    assert drawn.stdout.splitlines() == runs_of(turn_of(ROOT))
    assert run_command(sys.executable, "scripts/ci_runs.py", *drawn.stderr.split()[-2:]).stdout == drawn.stdout


def crash_of(work, *args):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(work, *args, ranks=1)
    return failed_outcome(failure.value)


def raises(error):
    raise error


def raises_elsewhere(error):
    raise error


def test_a_crash_is_stocks_only_with_the_same_error_in_the_same_function():
    stock = crash_of(raises, KeyError("step"))
    assert fails_as_stock(crash_of(lambda: raises(KeyError("step"))), stock)
    assert not fails_as_stock(crash_of(raises, KeyError("lr")), stock)
    assert not fails_as_stock(crash_of(raises, IndexError("step")), stock)
    assert not fails_as_stock(crash_of(raises_elsewhere, KeyError("step")), stock)


def test_errors_that_differ_only_in_folders_and_addresses_are_the_same():
    def work():
        raise FileNotFoundError(scratch_folder(), object())

    assert fails_as_stock(crash_of(work), crash_of(work))


def test_either_rank_may_fail_first():
    reports = [f"Traceback (most recent call last):\nKeyError: {key}" for key in "ab"]
    one, other = (failed_outcome(RanksFailed({rank: reports[rank] for rank in order})) for order in ((0, 1), (1, 0)))
    assert str(one) != str(other) and fails_as_stock(one, other)


def test_a_hang_is_stocks_only_if_stock_hangs():
    hang, crash = failed_outcome(RanksHung({0: "Hung"})), Outcome([Problem("crash", "KeyError")])
    outcomes = [hang, crash, Outcome([Problem("update", "off")]), Outcome()]
    pairs = [(patched, stock) for patched in outcomes for stock in outcomes if fails_as_stock(patched, stock)]
    assert pairs == [(hang, hang), (crash, crash)]
