import os

import pytest
from hypothesis import settings

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.ranks import reusing_ranks
from ds_gradfix.verify.releases import use_release

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--deepspeed", metavar="X.Y.Z", help="test this release instead of the installed one")


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("DS_GRADFIX")]:
        del os.environ[name]
    if config.getoption("deepspeed"):
        use_release(config.getoption("deepspeed"))


def pytest_report_header():
    return f"DeepSpeed {installed_release()}"


@pytest.fixture(scope="session")
def release():
    return installed_release()


@pytest.fixture(scope="session", autouse=True)
def trials_share_ranks():
    with reusing_ranks():
        yield
