"""Part of the replicas link: AutoTP's ranks give a weight that they all hold the same gradient.

Not to the bit, since each rank computes it for itself, and a GPU's kernels need not be deterministic.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...compat import parallel
from ...fingerprint.layout import Layout
from ...run_info import Symptom
from ...utils.naming import grouped
from ..record import AuditReport, Copy, Discrepancy

_LEAST_FAULT = 0.1  # of the gradient; a missing sum over the ranks is far more


def own_copies(layout: Layout, received: Any, allowed: Any) -> dict[str, Copy]:
    rows = {layout.names[row]: row for param, row in layout.row_of.items() if not parallel.is_sliced(param)}
    return {name: Copy(received[row].tolist(), float(allowed[row])) for name, row in rows.items()}


def judge_copies(reports: Sequence[AuditReport]) -> list[Discrepancy]:
    by_name: dict[str, list[Copy]] = defaultdict(list)
    for report in reports:
        for name, copy in report.copies.items():
            by_name[name].append(copy)
    names = [name for name, (first, *others) in by_name.items() if any(_differ(first, each) for each in others)]
    if not names:
        return []
    headline = f"the tensor-parallel ranks all hold these, and give them different gradients: {grouped(names)}."
    explanation = "The copies drift apart. Each rank sees only a part of their input, or draws its own dropout."
    return [Discrepancy("replicas", Symptom.COPIES, names, headline, explanation)]


def _differ(one: Copy, other: Copy) -> bool:
    size = max(math.hypot(*one.gradient), math.hypot(*other.gradient))
    return math.dist(one.gradient, other.gradient) > _LEAST_FAULT * size + one.rounding + other.rounding
