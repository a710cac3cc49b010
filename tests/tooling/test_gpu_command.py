"""Tests the bookkeeping of scripts/gpu.py on a few made-up tests."""

import json
import time

import gpu
import pytest

TESTS = """
import pytest, time
pytestmark = pytest.mark.gpu
def test_passes(): pass
def test_fails(): assert 1 == 2
def test_hangs(): time.sleep(600)
def test_skips(): pytest.skip("no cupy")
"""


@pytest.fixture
def job(tmp_path):
    (path := tmp_path / "test_some.py").write_text(TESTS)
    return gpu.GpuJob(gpu.JOBS[0].title, f"{path} -p no:cacheprovider")


@pytest.mark.slow
def test_a_part_ends_in_time_and_the_next_goes_on_after_the_test_that_hung(job, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "PART", 15)
    monkeypatch.setattr(gpu, "LAST_START", 14)
    setting = {"gpus": ["a GPU"], "torch": "2", "deepspeed": "0", "code": "abc"}
    results, path = {"setting": setting, "rehearsal": False, "jobs": {}}, tmp_path / "results.json"
    assert gpu.run_part(results, path, (job,))
    assert "| 1 passed, 1 failed, 1 killed, unfinished |" in gpu.render(results := json.loads(path.read_text()))
    assert not gpu.run_part(results, path, (job,))
    assert "| 1 passed, 1 failed, 1 killed, 1 skipped |" in gpu.render(results)
    assert [name.partition("::")[2] for name in gpu.failures(results)] == ["test_fails", "test_hangs"]


def test_workers_run_each_test_once(tmp_path):
    (path := tmp_path / "test_many.py").write_text(
        "import pytest\n@pytest.mark.gpu\n@pytest.mark.parametrize('n', range(9))\n"
        f"def test_it(n): open(f'{tmp_path}/{{n}}', 'x').close()\n"
    )
    entry = {"done": False, "results": {}}
    gpu.run_tests(gpu.GpuJob("many", f"{path} -p no:cacheprovider", shares_gpu=True), entry, time.time(), False, 2)
    assert gpu.counts_of(entry) == "9 passed"


def test_no_test_begins_after_the_deadline_and_a_broken_run_is_a_failure(job):
    entry = {"done": False, "results": {}}
    gpu.run_tests(job, entry, time.time() - gpu.LAST_START, False)
    assert entry == {"done": False, "results": {}}
    gpu.run_tests(job._replace(arguments="tests/gone.py"), entry, time.time(), False)
    assert entry["done"] and "not found" in entry["results"]["pytest"]["text"]


def test_the_page_is_that_of_the_stored_results():
    assert gpu.PAGE.read_text() == gpu.render_page(gpu.stored_results(gpu.RESULTS))
