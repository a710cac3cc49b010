"""Scenarios for stale-gradients."""

from __future__ import annotations

from math import nan

from ..replay.case import Fault
from .scenario import on_family

SCENARIOS = [
    on_family("stale-gradients", "zero2-offload", unused="step", fault=Fault(nan, param="optional.weight")),
    on_family("stale-gradients", "zero3", unused="step"),
    on_family("stale-gradients", "zero3", "first-unused", accumulation=2, unused="first_micro"),
    on_family("stale-gradients", "zero3-offload", "last-unused", accumulation=2, unused="last_micro"),
]
