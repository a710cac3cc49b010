"""Red, then green: each patch against real DeepSpeed and plain PyTorch."""

import pytest
from helpers import recorded_crashes
from row_proofs import assert_stop_is_right

from ds_gradfix.patches import PATCHES
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.scenarios import SCENARIOS, STACK_SCENARIOS

pytestmark = pytest.mark.any_release

RELEASE = installed_release()
REPAIRS = {patch.name: patch for patch in PATCHES if patch.repairs}
STOPS = {patch.name for patch in PATCHES if patch.stops}
RUNNABLE = [scenario for scenario in SCENARIOS if scenario.can_run(RELEASE)]


def scenarios(keep):
    return pytest.mark.parametrize("scenario", [each for each in RUNNABLE if keep(each)], ids=lambda each: each.id)


def test_every_patch_has_a_scenario():
    both = (*SCENARIOS, *STACK_SCENARIOS)
    assert {scenario.patch for scenario in both} == {patch.name for patch in PATCHES if patch.on_cpu}
    assert len({scenario.id for scenario in both}) == len(both)


@scenarios(lambda scenario: scenario.patch in REPAIRS)
def test_patched_run_is_right(scenario, on_device, assert_right):
    is_listed = scenario.id in recorded_crashes() and not on_device
    assert_right(scenario.run({}, on_device), lambda: scenario.run(None, on_device), is_listed)


AFFECTED = [
    (name, each.name)
    for name, patch in REPAIRS.items()
    for each in patch.affects
    if each.covers(RELEASE) and (name, each.name) in {(scenario.patch, scenario.proves) for scenario in SCENARIOS}
]


@pytest.mark.parametrize(("name", "affected"), AFFECTED)
def test_stock_is_wrong_and_this_patch_is_the_cure(name, affected, on_device, assert_right):
    own = [scenario for scenario in RUNNABLE if (scenario.patch, scenario.proves) == (name, affected)]
    own.sort(key=lambda scenario: scenario.id in recorded_crashes())  # A crash that stays proves nothing.
    proofs = (
        each for each in own if all(each.run(plugin, on_device).problems for plugin in (None, {"disable": [name]}))
    )
    proof = next(proofs, None)
    assert proof is not None
    patched = proof.run({}, on_device)
    assert_right(patched, lambda: proof.run(None, on_device), proof.id in recorded_crashes() and not on_device)
    if proof.runner is None and not (REPAIRS[name].precaution or proof.check_norm):
        assert patched.acted[name] > 0


@pytest.mark.long
@scenarios(lambda scenario: scenario.patch not in REPAIRS)
def test_a_defect_without_a_repair_warns_or_stops_wherever_it_occurs(scenario, assert_right):
    if scenario.patch in STOPS:
        assert_stop_is_right(scenario)
        return
    name, outcome = scenario.patch, scenario.run({})
    if outcome.traceback or scenario.id in recorded_crashes():
        assert_right(outcome, lambda: scenario.run(None), scenario.id in recorded_crashes())
    announced = any(f"trains wrongly on DeepSpeed {RELEASE} ({name})" in text for text in outcome.warnings)
    assert announced == (name in outcome.reported) == bool(outcome.problems), outcome
    if announced:
        assert "because strict is on" in scenario.run({"strict": True}).traceback
