"""Scenarios for resume-schedule, and the same resumes without offload."""

from dataclasses import replace

from ..frameworks.job import FrameworkJob
from .scenario import under_framework

_JOB = FrameworkJob(accumulation=1, micro_batches=4, resume_at=1)

SCENARIOS = [
    under_framework("resume-schedule", "full-zero2-offload", replace(_JOB, offload=True), "trainer"),
    under_framework(
        "resume-schedule", "lora-zero3-offload", replace(_JOB, stage=3, lora=True, offload=True), "trainer"
    ),
    under_framework("resume-schedule", "lora-zero2", FrameworkJob(stage=2, lora=True, resume_at=1), "trainer"),
    under_framework("resume-schedule", "full-zero3", FrameworkJob(stage=3, resume_at=1), "trainer"),
    under_framework("resume-schedule", "accelerate-offload", replace(_JOB, loop="accumulate", offload=True), "loop"),
]
