"""Scenarios for short-window. They are clipped, and run a cosine schedule over several epochs."""

from dataclasses import replace

from ..frameworks.job import FrameworkJob
from .scenario import under_framework

_JOB = FrameworkJob(micro_batches=5, epochs=3, clip=0.3, schedule="cosine")

SCENARIOS = [
    under_framework("short-window", "lora-zero2", replace(_JOB, lora=True)),
    under_framework("short-window", "full-zero3", replace(_JOB, stage=3)),
    under_framework("short-window", "accelerate", replace(_JOB, loop="accumulate", stage=2)),
]
