"""What was written against release 1376edb, and what was saved under it, goes on working."""

import json

import pytest
from helpers import ROOT, on_ranks
from released_program import train, without_training

STORED = ROOT / "tests" / "release-1376edb"
THEN = json.loads((STORED / "seen.json").read_text())


def assert_holds_all_of(old, new, path=""):
    """Every key is still there, with a value of the same kind."""
    assert old is None or type(new) is type(old), path
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{path}.{key}"
            assert_holds_all_of(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list) and old:
        assert_holds_all_of(old[0], new[0], f"{path}[0]")


def test_its_program_sees_the_same_keys_and_makes_the_same_updates():
    now = json.loads(json.dumps({**without_training(), "run": on_ranks(train, True)}))
    assert_holds_all_of(THEN, now)
    assert (now["check"]["code"], now["check"]["mistakes"]) == (1, THEN["check"]["mistakes"])
    assert now["read_config"]["config"] == THEN["read_config"]["config"]
    assert now["run"]["weights"] == pytest.approx(THEN["run"]["weights"], abs=1e-6)
    assert {key: now["run"]["step"][key] for key in THEN["run"]["step"]} == pytest.approx(THEN["run"]["step"], rel=1e-5)


@pytest.mark.parametrize("plugin", [False, True])
def test_its_checkpoint_resumes_whole(plugin):
    assert on_ranks(train, plugin, str(STORED))["weights"] == pytest.approx(THEN["run"]["weights"], abs=1e-6)
