"""The runner of other projects' tests, on a small suite that is written here."""

import os
import subprocess
import sys
import time

import psutil
import pytest
from helpers import run_command
from maintenance.releases import cache_folder
from upstream_suites.isolation import in_own_process_group
from upstream_suites.projects import download_tests
from upstream_suites.results import FAILED, PASSED, UpstreamResult, add_result, read_results

from ds_gradfix.errors import GradfixError

SUITE = """
import sys, pytest

def is_patched():
    return sys.modules["ds_gradfix.runtime.lifecycle"].current is not None

@pytest.mark.parametrize("case", range(5))
def test_passes(case):
    pass

def test_skips():
    pytest.skip("not here")

def test_fails_alike():
    raise KeyError("both")

def test_fails_otherwise():
    raise KeyError("plugin" if is_patched() else "stock")

def test_fails_with_the_plugin():
    assert not is_patched()
"""


@pytest.mark.slow
def test_it_samples_resumes_and_lists_what_differs(tmp_path):
    (tmp_path / "tests" / "deepspeed").mkdir(parents=True)
    (tmp_path / "tests" / "deepspeed" / "test_it.py").write_text(SUITE)
    (tmp_path / "ds_gradfix").mkdir()
    for shared in ("kernels", "libraries"):  # They take minutes to make.
        (cache_folder() / shared).mkdir(parents=True, exist_ok=True)
        (tmp_path / "ds_gradfix" / shared).symlink_to(cache_folder() / shared)

    def run(*arguments):
        command = [sys.executable, "scripts/upstream_tests.py", "accelerate", "--tests", tmp_path / "tests"]
        return run_command(*command, *arguments, seconds=600, XDG_CACHE_HOME=str(tmp_path))

    stock = run("--side", "stock")
    assert stock.returncode == 0 and "| accelerator | 9 | 5 | 2 | 1 | 2 | 0 | 0 | 0 |" in stock.stdout, stock.stderr
    both = run("--sample", "2")
    assert both.returncode == 1 and "| accelerator | 9 | 6 | 3 | 1 | 2 | 0 | 6 | 2 |" in both.stdout, both.stderr
    listed = [line.rpartition("::")[2] for line in both.stdout.splitlines() if "::" in line]
    assert listed == ["test_fails_otherwise", "test_fails_with_the_plugin"]
    assert "[1/1] passed" in both.stderr  # Stock had only the new case left.


@pytest.mark.parametrize(
    ("end", "error"), [(lambda: None, None), (lambda: time.sleep(60), TimeoutError), (lambda: os._exit(1), EOFError)]
)
def test_a_worker_ends_with_its_test(end, error, tmp_path):
    def work():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        end()

    if error is None:
        in_own_process_group(work, 30)
    else:
        with pytest.raises(error):
            in_own_process_group(work, 3)
    worker = int((tmp_path / "pid").read_text())
    for _ in range(100):
        if not any(each.pid == worker and each.info["status"] != "zombie" for each in psutil.process_iter(["status"])):
            return
        time.sleep(0.1)
    pytest.fail("the worker still runs")


def test_a_result_that_was_cut_short_is_run_again(tmp_path):
    path = tmp_path / "results.jsonl"
    add_result(path, "first", UpstreamResult(PASSED))
    add_result(path, "second", UpstreamResult(FAILED, "a tab\tand a line\n"))
    path.write_text(path.read_text()[:-20])
    add_result(path, "third", UpstreamResult(PASSED))
    assert list(read_results(path)) == ["first", "third"]


def test_the_tests_come_from_the_versions_tag(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (test := tmp_path / "origin" / "tests" / "test_it.py").parent.mkdir(parents=True)
    git = ["git", "-C", tmp_path / "origin", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for version in ("1.0", "2.0"):
        test.write_text(version)
        for arguments in (["init"], ["add", "."], ["commit", "-m", version], ["tag", f"v{version}"]):
            assert run_command(*git, *arguments).returncode == 0
    origin = (tmp_path / "origin").as_uri()
    assert (download_tests("it", origin, "1.0") / "test_it.py").read_text() == "1.0"
    with pytest.raises(GradfixError, match=r"(?s)--tests.*v3\.0"):
        download_tests("it", origin, "3.0")
