"""The last part of the gradient link: the norm by which the step was clipped is that of the gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...run_info import Symptom
from ...step import Step
from ..record import AuditReport, Discrepancy
from .gradient import LINK


def judge_norm(step: Step, reports: Sequence[AuditReport], is_published: bool) -> list[Discrepancy]:
    if any(fault.symptom is Symptom.NONFINITE for report in reports for fault in report.faults):
        return []
    if step.norm_is_bad:
        headline = "the step was applied although the norm of its gradient is not finite."
        return [Discrepancy(LINK, Symptom.NONFINITE, [], headline)]
    shares, reported = [report.received_squares for report in reports], step.norms()[1]
    if reported is None or None in shares or not (step.clip_limit > 0 or is_published):
        return []
    if any(fault.kind == LINK for report in reports for fault in report.faults):
        return []  # a wrong gradient says more
    received = math.sqrt(sum(filter(None, shares)))
    if math.isclose(received, reported, rel_tol=max(report.norm_tolerance for report in reports), abs_tol=1e-12):
        return []
    headline = (
        f"the optimizer received a gradient of norm {received:.4g}, "
        f"but the reported norm after clipping is {reported:.4g}."
    )
    return [Discrepancy(LINK, Symptom.NORM, [], headline, "The clipping goes by a norm that is not the gradient's.")]
