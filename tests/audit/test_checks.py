"""The protocol of the checks, and their independence from the patches."""

import pytest
from helpers import build, on_ranks, train

import ds_gradfix
from ds_gradfix.audit.checks import CHECKS, Check
from ds_gradfix.audit.record import Discrepancy, percent
from ds_gradfix.callbacks import auditor
from ds_gradfix.compat import schedules
from ds_gradfix.compat.hooks import points
from ds_gradfix.run_info import Symptom
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils import rounding
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within


class ForwardCount(Check):
    """Wants one forward in a step."""

    name = "forwards"

    def reset(self):
        self.forwards = []

    def outer_hooks(self, audited):
        return [points.FORWARD.on(self.host.observing(self.forwards.append))] if audited else ()

    def judge(self, audited, step, report):
        report.checks.append(self.name)
        if len(self.forwards) != 1:
            report.faults.append(Discrepancy(self.name, Symptom.STEPS, [], f"it had {len(self.forwards)} forwards."))


def test_a_new_check_needs_only_its_entry_and_may_watch_another_hook_point():
    def work():
        auditor.CHECKS = (*CHECKS, ForwardCount)
        ds_gradfix.apply()
        trainee = train(Case(steps=1))
        passed = ds_gradfix.last_audit(trainee.engine).passed
        with torch.no_grad():
            trainee.engine(*trainee.batch(0, 0))
        trainee.step(1)
        return passed, [each.text for each in ds_gradfix.last_audit(trainee.engine).findings]

    assert on_ranks(work) == (
        ("gradient", "update", "rate", "replicas", "forwards"),
        ["Audit of step 2: it had 2 forwards."],
    )


def spoil(function, replacement):
    """Swapping the code reaches every module that has imported the function, the audit's too."""
    function.__code__ = replacement.__code__


def test_it_catches_a_patch_that_takes_an_edit_for_rounding():
    def work():
        spoil(rounding.rounding_tolerance, lambda weight: 1e3)
        ds_gradfix.apply()
        trainee = train(Case(stage=2, precision="bf16", steps=1))
        with torch.no_grad():
            trainee.model.head.weight += 0.1
        trainee.step(1)
        return [(each.kind, each.parameters) for each in ds_gradfix.last_audit(trainee.engine).findings]

    assert on_ranks(work) == [("weights", ("head.weight",))]


@pytest.mark.any_release
@pytest.mark.skipif(within(installed_release(), ">0.18.9"), reason="later releases start a warm-up right")
def test_it_catches_a_patch_that_overlooks_the_start_of_a_warmup():
    def work():
        spoil(schedules.groups_ahead_of_warmup, lambda engine: {})
        ds_gradfix.apply()
        (trainee := build(Case(scheduler="WarmupCosineLR", groups=2))).step(0)
        return ds_gradfix.last_audit(trainee.engine).findings

    (finding,) = on_ranks(work)
    assert finding.kind == "rate" and "but its warm-up starts at" in finding.text


def test_a_percentage_never_has_an_exponent():
    assert [percent(each) for each in (0, 8e-8, 0.0039, 0.11, 12)] == ["0.01%", "0.01%", "0.39%", "11%", "1200%"]
