import faulthandler
import os
import subprocess
import sys
import zlib

import pytest
from hypothesis import settings
from maintenance.releases import use_release
from maintenance.stacks import find_stack, use_stack

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.outcome import fails_as_stock
from ds_gradfix.verify.harness.ranks import reusing_ranks

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")

# Read now, before the test harness hides the GPUs from this process and its children.
DEVICE_VARIABLES = {name: os.environ.get(name) for name in ("DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES")}
PROOFS = "test_stock_is_wrong_"  # On an older version, every share runs the tests whose names start so.

# gloo aborts ranks whose collectives do not match, which is what stock does in some scenarios. pytest's fault handler
# would print their stacks on the terminal. This sends them to the rank's own log, which a failure shows.
os.register_at_fork(after_in_child=lambda: faulthandler.enable(2))


def pytest_addoption(parser):
    parser.addoption("--deepspeed", metavar="X.Y.Z", help="test this release instead of the installed one")
    parser.addoption("--stack", metavar="NAME", type=find_stack, help="test this stack of patches/stacks.csv")
    parser.addoption(
        "--share", metavar="K/N", help="run the Kth of N parts of the tests, and the proofs of older versions"
    )


def pytest_collection_modifyitems(config, items):
    for marker in ("compiles", "pretrained"):
        if marker not in config.getoption("markexpr"):
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
    if config.getoption("share"):
        share, shares = map(int, config.getoption("share").split("/"))
        own = [item for item in items if zlib.crc32(item.nodeid.encode()) % shares == share - 1]
        is_older = config.getoption("deepspeed") or config.getoption("stack")
        items[:] = [item for item in items if item in own or (is_older and item.name.startswith(PROOFS))]


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("DS_GRADFIX")]:
        del os.environ[name]
    if config.getoption("deepspeed"):
        use_release(config.getoption("deepspeed"))
    if config.getoption("stack"):
        use_stack(config.getoption("stack"))


def pytest_report_header():
    return f"DeepSpeed {installed_release()}"


@pytest.fixture(scope="session")
def release():
    return installed_release()


@pytest.fixture
def known_miss(request):
    """After `known_miss(True, reason)`, an assertion of the test must fail. A failure before that call counts."""

    def expect(condition, reason):
        request.applymarker(pytest.mark.xfail(condition, reason=reason, raises=AssertionError, strict=True))

    return expect


@pytest.fixture
def assert_right(known_miss):
    """Excuses a crash only where it is listed, and where `run_stock()` meets the same error."""

    def check(outcome, run_stock, is_listed):
        if outcome.problems:
            stock = run_stock()
            assert fails_as_stock(outcome, stock), f"{outcome}, and stock is {stock}\n{outcome.traceback}"
        known_miss(is_listed, f"stock stops too: {outcome}")
        assert outcome.problems == [], outcome.traceback

    return check


@pytest.fixture(scope="session", autouse=True)
def trials_share_ranks():
    with reusing_ranks():
        yield


@pytest.fixture(scope="session")
def gpu_count():
    environment = {name: value for name, value in {**os.environ, **DEVICE_VARIABLES}.items() if value is not None}
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(command, env=environment, capture_output=True, check=True, timeout=120).stdout)


@pytest.fixture
def gpus(gpu_count, monkeypatch):
    if not gpu_count:
        pytest.skip("needs a GPU")
    for name, value in DEVICE_VARIABLES.items():
        monkeypatch.delenv(name, raising=False)
        if value is not None:
            monkeypatch.setenv(name, value)
    return gpu_count


@pytest.fixture(params=[pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)])
def on_device(request):
    if request.param:
        request.getfixturevalue("gpus")
    return request.param
