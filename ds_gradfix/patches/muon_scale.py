"""Muon's update replaces the gradient inside the reduction, and is then unscaled and accumulated like one."""

from ..run_info import ZERO_FAMILIES, Family, Run
from ._muon_in_step import affecting, muon_patch


def _is_scaled(run: Run) -> bool:
    accumulates_updates = run.family is Family.ZERO3 and run.accumulation_steps > 1
    return run.family in ZERO_FAMILIES and ("fp16" in (run.precision, run.autocast) or accumulates_updates)


PATCH = muon_patch(
    "muon-scale",
    "Muon's update is divided by the loss scale, or under ZeRO-3 grows with the accumulation steps.",
    affecting(">=0.17.6,<=0.19.7", "Muon in fp16, or under ZeRO-3 with accumulation", _is_scaled),
    alters_resume="Muon's steps now have their true size, and in fp16 its saved momentum is too large at first.",
)
