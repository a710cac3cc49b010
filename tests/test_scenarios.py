"""Red, then green: each patch against real DeepSpeed and plain PyTorch."""

from dataclasses import replace

import pytest

from ds_gradfix.facts import within
from ds_gradfix.patches import PATCHES
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.scenarios import SCENARIOS, STACK_SCENARIOS

pytestmark = pytest.mark.any_release

RELEASE = installed_release()
REPAIRS = {patch.name: patch for patch in PATCHES if patch.repairs}
RUNNABLE = [scenario for scenario in SCENARIOS if scenario.can_run(RELEASE)]


def scenarios(keep):
    return pytest.mark.parametrize("scenario", [each for each in RUNNABLE if keep(each)], ids=lambda each: each.id)


def test_every_patch_has_a_scenario():
    both = (*SCENARIOS, *STACK_SCENARIOS)
    assert {scenario.patch for scenario in both} == {patch.name for patch in PATCHES}
    assert len({scenario.id for scenario in both}) == len(both)


@scenarios(lambda scenario: scenario.patch in REPAIRS)
def test_patched_run_is_right(scenario, on_device):
    outcome = scenario.run({}, on_device)
    assert outcome.problems == [], outcome.traceback


AFFECTED = [
    (name, each.name)
    for name, patch in REPAIRS.items()
    for each in patch.affects
    if each.covers(RELEASE) and (name, each.name) in {(scenario.patch, scenario.proves) for scenario in SCENARIOS}
]


@pytest.mark.parametrize(("name", "affected"), AFFECTED)
def test_stock_is_wrong_and_this_patch_is_the_cure(name, affected, on_device):
    own = [scenario for scenario in RUNNABLE if (scenario.patch, scenario.proves) == (name, affected)]
    assert any(all(each.run(plugin, on_device).problems for plugin in (None, {"disable": [name]})) for each in own)


@pytest.mark.parametrize("name", [patch.name for patch in PATCHES if not patch.repairs])
def test_a_defect_without_a_repair_is_announced_wherever_it_strikes(name):
    for scenario in (each for each in RUNNABLE if each.patch == name):
        outcome = scenario.run({})
        announced = any(f"trains wrongly on DeepSpeed {RELEASE} ({name})" in text for text in outcome.warnings)
        assert announced == (name in outcome.reported) == bool(outcome.problems), (scenario.id, outcome)
        if announced:
            assert "because strict is on" in scenario.run({"strict": True}).traceback


@pytest.mark.skipif(within(RELEASE, "<0.17.6"), reason="Muon came with 0.17.6")
@pytest.mark.parametrize("clip", [0.0, 1.0])
def test_the_workaround_for_muon_needs_clipping_off(clip):
    """As patches/muon-scale.md says."""
    for scenario in (each for each in RUNNABLE if each.id == "muon-scale/fp16"):
        outcome = replace(scenario, case=replace(scenario.case, precision="bf16", clip=clip)).run({})
        assert outcome.verdict == ("wrong" if clip else "right"), outcome
