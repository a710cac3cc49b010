"""A healthy run is not changed, and checkpoints load with and without the plugin."""

from dataclasses import replace

import pytest
from helpers import recorded_crashes
from maintenance.matrix import OF_DEEPSPEED
from maintenance.results import CONTROLS

from ds_gradfix.patches import PATCHES
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.plugin import PATCHED
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios import FAMILIES, SCENARIOS, Scenario
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

FORCED = {"enable": [patch.name for patch in PATCHES if patch.repairs and patch.harmless]}


@pytest.mark.long
@pytest.mark.parametrize("name", CONTROLS)
def test_a_healthy_run_keeps_its_bits(name, on_device):
    stock, patched = (run_trial(CONTROLS[name], plugin, on_device=on_device) for plugin in (None, PATCHED))
    assert patched.problems == [] and patched.warnings == [], patched.traceback
    assert stock.problems or stock.digest == patched.digest
    assert stock.problems or {name for name, count in patched.acted.items() if count} == set()


@pytest.mark.parametrize("name", [patch.name for patch in OF_DEEPSPEED if patch.repairs and patch.harmless])
@pytest.mark.slow
def test_a_patch_forced_on_leaves_its_scenario_right(name, release, assert_right):
    own = (each for each in SCENARIOS if each.patch == name and each.can_run(release))
    scenario = next(own, Scenario(name, "control", CONTROLS["zero2"]))
    assert_right(scenario.run(FORCED), lambda: scenario.run(None), scenario.id in recorded_crashes())


def is_fixed_here(scenario, release):
    """Whether this release lacks the scenario's defect, and its patch promises to leave such a release right."""
    patch = next(each for each in PATCHES if each.name == scenario.patch)
    affected = next(each for each in patch.affects if each.name == scenario.proves)
    can_be_forced = patch.repairs and patch.harmless and not affected.exact
    return can_be_forced and scenario.can_run(release) and not affected.covers(release)


@pytest.mark.parametrize(
    "scenario", [each for each in SCENARIOS if is_fixed_here(each, installed_release())], ids=lambda each: each.id
)
@pytest.mark.slow
def test_a_patch_leaves_a_release_right_that_has_the_fix(scenario, assert_right):
    """An untested release gets the patches of its neighbours, whether it still has their defects or not."""
    outcome = scenario.run({"enable": [scenario.patch]})
    assert_right(outcome, lambda: scenario.run(None), scenario.id in recorded_crashes())


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("saver", [None, PATCHED], ids=["stock-to-patched", "patched-to-stock"])
def test_checkpoints_load_both_ways(family, saver, release, assert_right):
    case = replace(FAMILIES[family], optimizer="adam", groups=2, resume_at=2)
    outcome = run_trial(case, saver, check_norm=False, switch_at_resume=True)
    # See patches/bf16-stage0.md: stock saves no optimizer state here, and cannot load its own checkpoint.
    if within(release, ">=0.17.6,<=0.18.4") and family == "bf16-optimizer":
        if saver is None:
            assert not outcome.traceback and "the optimizer starts afresh" in outcome.warnings[0]
        else:
            assert_right(outcome, lambda: run_trial(case, None), is_listed=True)
        return
    # Stock's own steps may be wrong on this release. Then it is only held to loading the weights.
    moments = ("resume",) if run_trial(replace(case, resume_at=None), None).problems else ("resume", "step")
    assert not outcome.traceback
    assert [problem for problem in outcome.problems if problem.text.startswith(moments)] == []
