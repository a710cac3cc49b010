"""Scenarios for zero3-weights-load."""

from __future__ import annotations

from .scenario import on_family

SCENARIOS = [
    on_family("zero3-weights-load", "zero3", "module-only", ranks=2, resume_at=1, steps=2, load="module"),
    on_family("zero3-weights-load", "zero3", "split", ranks=2, tensor_parallel=2, resume_at=1, steps=2, load="module"),
    on_family("zero3-weights-load", "zero3", "tag", ranks=2, resume_at=1, steps=2, load="weights", earlier_tag=True),
]
