"""A short slice of the random search, and the search's own parts."""

import pytest
from harm.script import Script
from maintenance.search import classify, draw_case, is_valid
from maintenance.shrinking import shrink

from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.trial import run_trial


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.parametrize("seed", range(20))
def test_no_silent_disagreement(seed, release):
    case = draw_case(seed, release)
    kind, outcome = classify(case)
    assert kind in ("right", "warned of", "stock fails too"), (case, outcome)


def test_a_seed_names_one_case(release):
    assert draw_case(7, release) == draw_case(7, release) != draw_case(8, release)


def test_a_finding_shrinks_to_its_trigger(release):
    def fails(case):
        return run_trial(case, {"disable": ["scale-growth"]}).verdict == "wrong"

    found = Case(stage=2, precision="fp16", scale_window=1, groups=3, tied=True, zero={"reduce_scatter": False})
    assert shrink(found, lambda case: is_valid(case, release), fails) == Case(precision="fp16", scale_window=1)


def test_shrinking_drops_single_items_and_never_runs_what_is_not_valid():
    def fails(script):
        assert script.stage == 3
        return "ema" in script.habits

    found = Script(stage=3, nan=True, habits=("resume", "ema", "evaluate"))
    assert shrink(found, lambda script: script.stage == 3, fails) == Script(stage=3, habits=("ema",))
    found = Case(zero={"a": 1, "b": 2, "c": 3})
    assert shrink(found, lambda case: True, lambda case: "b" in case.zero) == Case(zero={"b": 2})
