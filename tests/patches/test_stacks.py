"""Red, then green, under the installed Trainer and accelerate, against the same run under DDP.

`--stack` selects older versions of them.
"""

from dataclasses import replace

import pytest
from helpers import on_ranks, recorded_crashes
from row_proofs import assert_stop_is_right

import ds_gradfix
from ds_gradfix.patches import PATCHES
from ds_gradfix.run_info import Harm
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.frameworks.trial import run_job
from ds_gradfix.verify.harness.outcome import fails_as_stock
from ds_gradfix.verify.harness.plugin import AUDITED, PATCHED
from ds_gradfix.verify.scenarios import STACK_SCENARIOS

pytestmark = pytest.mark.any_stack

LIBRARIES = installed_libraries()
REPAIRS = [patch for patch in PATCHES if patch.repairs]
FORCED = {"enable": [patch.name for patch in REPAIRS if patch.libraries]}
CRASHING = {patch.name for patch in PATCHES if patch.harm is Harm.CRASH}
AFFECTED = [
    (patch.name, each.name) for patch in REPAIRS for each in patch.affects if each.libraries and each.fits(LIBRARIES)
]
STOPS = {patch.name for patch in PATCHES if patch.stops}


@pytest.mark.long
@pytest.mark.parametrize("scenario", [it for it in STACK_SCENARIOS if it.patch in STOPS], ids=lambda each: each.id)
def test_a_run_that_loses_a_setting_is_stopped(scenario):
    assert assert_stop_is_right(scenario)


@pytest.mark.parametrize("scenario", [it for it in STACK_SCENARIOS if it.patch not in STOPS], ids=lambda each: each.id)
def test_a_patched_run_makes_the_updates_of_ddp(scenario, on_device, assert_right):
    outcome = scenario.run({**AUDITED, **FORCED}, on_device)
    assert_right(outcome, lambda: scenario.run(None, on_device), scenario.id in recorded_crashes())
    assert outcome.warnings == []


@pytest.mark.long
@pytest.mark.parametrize(("name", "affected"), AFFECTED)
def test_stock_is_wrong_the_audit_names_the_patch_and_the_patch_is_the_cure(name, affected, assert_right):
    own = [each for each in STACK_SCENARIOS if (each.patch, each.proves) == (name, affected)]
    own.sort(key=lambda scenario: scenario.id in recorded_crashes())  # A crash that stays proves nothing.
    scenario, stock = next((each, outcome) for each in own if (outcome := each.run(None)).problems)
    patched = scenario.run(PATCHED)
    assert_right(patched, lambda: stock, scenario.id in recorded_crashes())
    assert patched.acted[name] > 0
    if scenario.hangs_stock:  # The audit gets no step to judge.
        return
    observed = scenario.run({"observe": True})
    if name in CRASHING:
        assert fails_as_stock(observed, stock)
        return
    assert stock.verdict == "wrong" and observed.digest == stock.digest
    if scenario.job.pretrained:  # The weights are lost before there is an engine to audit.
        return
    # A loop in which accelerate has given up the script's count no longer shows it.
    named = "asks accelerate to accumulate 3" if (name, affected) == ("missing-accumulation", "loop") else name
    assert any(named in text for text in observed.warnings), observed.warnings


def test_a_fault_between_audited_steps_stops_every_rank_under_strict():
    job = FrameworkJob("accumulate", accumulation=1, micro_batches=4, offload=True, resume_at=1)
    outcome = run_job(job, {"observe": True, "strict": True})
    assert outcome.traceback.count("Audit of step 3: group 0 is stepped at a learning rate of") == 2


def makes_up_for_deepspeed(base):
    class Fork(base):
        def training_step(self, model, inputs, *count):
            model.train()
            loss = self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=count[0])
            self.accelerator.backward(
                loss * (self.args.gradient_accumulation_steps if self.is_deepspeed_enabled else 1)
            )
            return loss.detach()

    return Fork


def turns_the_division_off(base):
    class Fork(base):
        def training_step(self, model, inputs, *count):
            model.train()
            loss = self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=count[0])
            self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
            return loss.detach()

    return Fork


def relies_on_deepspeeds_division(base):
    class Fork(base):
        def training_step(self, model, inputs, *count):
            model.train()
            loss = model(**self._prepare_inputs(inputs)).loss
            self.accelerator.backward(
                loss / (1 if self.is_deepspeed_enabled else self.args.gradient_accumulation_steps)
            )
            return loss.detach()

    return Fork


def sets_its_own_boundaries(base):
    class Fork(turns_the_division_off(base)):
        def training_step(self, model, inputs, *count):
            if self.is_deepspeed_enabled:
                model.set_gradient_accumulation_boundary(self.accelerator.sync_gradients)
            return super().training_step(model, inputs, *count)

    return Fork


FORKS = [makes_up_for_deepspeed, turns_the_division_off, relies_on_deepspeeds_division, sets_its_own_boundaries]


@pytest.mark.long
@pytest.mark.skipif(LIBRARIES.meets("transformers<4.46.2"), reason="Trainer does not yet average over the window")
@pytest.mark.parametrize("fork", FORKS)
def test_a_fork_that_is_right_on_stock_is_not_corrected_twice(fork):
    # There are as many accumulation steps as ranks, since Trainer may also multiply by those.
    job = FrameworkJob(subclass=fork, accumulation=2, micro_batches=4)
    job = replace(job, micro_batches=5, epochs=2) if fork is sets_its_own_boundaries else job
    # DeepSpeed's own division is faulty on some releases, so the other patches are on in both.
    stock, patched = run_job(job, {"disable": FORCED["enable"]}), run_job(job, {**AUDITED, **FORCED})
    assert stock.verdict == "right" and (patched.digest, patched.warnings) == (stock.digest, [])


@pytest.mark.skipif(LIBRARIES.meets("transformers<4.46.2"), reason="Trainer does not yet average over the window")
def test_as_many_ranks_as_accumulation_steps_are_not_taken_for_a_forks_remedy():
    (scenario,) = (each for each in STACK_SCENARIOS if each.id == "double-division/own-step")
    assert run_job(replace(scenario.job, accumulation=2, micro_batches=4), PATCHED).verdict == "right"


@pytest.mark.skipif(LIBRARIES.meets("transformers<4.51"), reason="there is no Qwen3-MoE yet")
def test_a_mixture_of_experts_whose_ranks_use_different_experts():
    job = FrameworkJob(moe=True, micro_batches=6)
    patched = run_job(job, AUDITED)
    assert (patched.problems, patched.warnings) == ([], [])
    # From version 5, a layer's experts share one tensor.
    assert (
        bool(run_job(job, None).problems) == bool(patched.acted["routed-experts"]) == LIBRARIES.meets("transformers<5")
    )


def test_status_gives_the_state_for_the_installed_versions():
    states = on_ranks(lambda: {name: each.state for name, each in ds_gradfix.status().patches.items()}, ranks=1)
    assert states["short-window"] == ("pending" if LIBRARIES.meets("accelerate<1.8") else "not needed on this release")
