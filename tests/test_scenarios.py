"""Red, then green: each patch against real DeepSpeed and plain PyTorch."""

import pytest
from helpers import ROOT
from maintenance import matrix

from ds_gradfix.patches import PATCHES
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.scenarios import SCENARIOS, STACK_SCENARIOS

pytestmark = pytest.mark.any_release

RELEASE = installed_release()
REPAIRS = {patch.name: patch for patch in PATCHES if patch.repairs}
RECORDED = matrix.read_results(ROOT / "patches" / "results" / f"{RELEASE}.csv")
RUNNABLE = [scenario for scenario in SCENARIOS if scenario.can_run(RELEASE)]


def scenarios(keep):
    return pytest.mark.parametrize("scenario", [each for each in RUNNABLE if keep(each)], ids=lambda each: each.id)


def stops_on_stock_too(scenario, outcome):
    """Only where the matrix has recorded that, and limits.md lists it."""
    return RECORDED[scenario.id].patched == outcome.verdict == scenario.run(None).verdict == "crash"


def test_every_patch_has_a_scenario():
    both = (*SCENARIOS, *STACK_SCENARIOS)
    assert {scenario.patch for scenario in both} == {patch.name for patch in PATCHES if patch.on_cpu}
    assert len({scenario.id for scenario in both}) == len(both)


@scenarios(lambda scenario: scenario.patch in REPAIRS)
def test_patched_run_is_right(scenario, on_device):
    outcome = scenario.run({}, on_device)
    assert outcome.problems == [] or stops_on_stock_too(scenario, outcome), outcome.traceback


AFFECTED = [
    (name, each.name)
    for name, patch in REPAIRS.items()
    for each in patch.affects
    if each.covers(RELEASE) and (name, each.name) in {(scenario.patch, scenario.proves) for scenario in SCENARIOS}
]


@pytest.mark.parametrize(("name", "affected"), AFFECTED)
def test_stock_is_wrong_and_this_patch_is_the_cure(name, affected, on_device):
    own = [scenario for scenario in RUNNABLE if (scenario.patch, scenario.proves) == (name, affected)]
    proofs = (
        each for each in own if all(each.run(plugin, on_device).problems for plugin in (None, {"disable": [name]}))
    )
    proof = next(proofs, None)
    assert proof is not None
    if proof.runner is None and not (REPAIRS[name].precaution or proof.check_norm):
        assert proof.run({}, on_device).acted[name] > 0


@pytest.mark.parametrize("name", [patch.name for patch in PATCHES if patch.on_cpu and not patch.repairs])
def test_a_defect_without_a_repair_is_announced_wherever_it_strikes(name):
    for scenario in (each for each in RUNNABLE if each.patch == name):
        outcome = scenario.run({})
        if outcome.traceback:
            assert stops_on_stock_too(scenario, outcome), outcome.traceback
            continue
        announced = any(f"trains wrongly on DeepSpeed {RELEASE} ({name})" in text for text in outcome.warnings)
        assert announced == (name in outcome.reported) == bool(outcome.problems), (scenario.id, outcome)
        if announced:
            assert "because strict is on" in scenario.run({"strict": True}).traceback
