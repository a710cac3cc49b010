"""The parts of the gradient check that need the reports of all pipeline stages and tensor-parallel ranks."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ...compat import parallel
from ...fingerprint.compare import compare
from ...fingerprint.layout import Layout
from ...run_info import Symptom
from ...step import Step
from ...utils.naming import grouped
from ...utils.types import Tensor
from ..record import AuditReport, Discrepancy, GradientCopy

# Each rank computes its copy for itself, and a GPU's kernels need not be deterministic. A missing sum is far more.
_COPIES_TOLERANCE = 0.1
_AT_THE_LIMIT = 0.99


def own_copies(layout: Layout, received: Tensor, norms: Tensor, allowed: Tensor) -> dict[str, GradientCopy]:
    rows = {layout.names[row]: row for param, row in layout.row_of.items() if not parallel.is_sliced(param)}
    return {
        name: GradientCopy([*received[row].tolist(), float(norms[row]) ** 2], float(allowed[row]))
        for name, row in rows.items()
    }


def judge_copies(reports: Sequence[AuditReport]) -> list[Discrepancy]:
    """AutoTP's ranks must give the same gradient to a weight that they all hold."""
    by_name: dict[str, list[GradientCopy]] = defaultdict(list)
    for report in reports:
        for name, copy in report.copies.items():
            by_name[name].append(copy)
    names = [name for name, (first, *others) in by_name.items() if any(_differ(first, each) for each in others)]
    if not names:
        return []
    headline = f"the tensor-parallel ranks all hold these weights, and give them different gradients: {grouped(names)}."
    explanation = "The copies drift apart. Each rank sees only a part of their input, or draws its own dropout."
    return [Discrepancy("replicas", Symptom.COPIES, names, headline, explanation)]


def _differ(one: GradientCopy, other: GradientCopy) -> bool:
    pair = compare(one.fingerprint, other.fingerprint)
    return pair.distance > _COPIES_TOLERANCE * pair.estimated_size + one.rounding + other.rounding


def judge_norm(step: Step, reports: Sequence[AuditReport], is_published: bool) -> list[Discrepancy]:
    """The norm by which the step was clipped, or which the plugin publishes, must be that of the gradient."""
    faults = [fault for report in reports for fault in report.faults]
    if any(fault.symptom is Symptom.NONFINITE for fault in faults):
        return []
    if step.norm_is_bad:
        headline = "the step was applied although the norm of its gradient is not finite."
        return [Discrepancy("gradient", Symptom.NONFINITE, [], headline, size=math.inf)]
    shares, reported = [report.received_squares for report in reports], step.norms()[1]
    if reported is None or None in shares or not (step.clip_limit > 0 or is_published):
        return []
    if any(fault.kind == "gradient" for fault in faults):
        return []  # A wrong gradient says more than its wrong norm.
    received = math.sqrt(sum(filter(None, shares)))
    if math.isclose(received, reported, rel_tol=max(report.norm_tolerance for report in reports), abs_tol=1e-12):
        return []
    headline = (
        f"the optimizer received a gradient of norm {received:.4g}, "
        f"but the reported norm after clipping is {reported:.4g}."
    )
    # Below the limit, only the logged number is wrong.
    larger, explanation = max(received, reported), "The clipping uses a norm that is not the gradient's."
    size = abs(received - reported) / larger if 0 < _AT_THE_LIMIT * step.clip_limit <= larger else 0.0
    return [Discrepancy("gradient", Symptom.NORM, [], headline, explanation, size)]
