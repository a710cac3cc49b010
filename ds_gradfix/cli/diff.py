"""`ds-gradfix diff`"""

from __future__ import annotations

import argparse
import math
import os
import re
from dataclasses import asdict
from datetime import datetime

from ..audit.record import percent
from ..errors import GradfixError
from ..journal.comparison import HORIZON, Diff
from ..journal.diff import diff_of
from ..journal.format import TIME_FORMAT
from ..journal.reader import JobJournal, counted, journals_in
from ..terminal import table
from ..utils.naming import groups_of
from .output import print_json, print_lines

_HEADLINES = {
    "parameters": "different trainable parameters",
    "initial weights": "different initial weights",
    "weights": "different weights",
    "data": "different data",
    "skip": "a skipped step",
    "rate": "different learning rates",
    "settings": "different settings of the optimizer",
    "loss": "different losses",
    "gradient": "different gradients",
    "update": "different updates from the optimizer",
}


def run(options: argparse.Namespace) -> int:
    if options.tolerance is not None and not 0 <= options.tolerance <= HORIZON:
        raise GradfixError(f"--tolerance is {options.tolerance}, but takes a share from 0 to {HORIZON}, such as 0.01.")
    if options.steps is not None and options.steps < 1:
        raise GradfixError(f"--steps is {options.steps}, but takes the number of optimizer steps, from 1 up.")
    choices: list[str] = []
    result = diff_of(_job_in(options.a, choices), _job_in(options.b, choices), options.tolerance, options.steps)
    result.notes += choices
    if options.json:
        print_json(asdict(result))
    else:
        headline, details = _verdict(result, options.tolerance)
        if result.not_compared:
            details.append(f"Not compared, for lack of a record: the {', the '.join(result.not_compared)}.")
        details += result.notes
        if result.config_differences:
            details.append(f"The configs differ in {', '.join(result.config_differences)}.")
        print_lines(table([headline, *((line,) for line in details), f"A: {result.a}", f"B: {result.b}"], indent="  "))
    return int(not result.agree)


def _job_in(place: str, notes: list[str]) -> JobJournal:
    """Return the job that is named, as in FILE#2, or else the latest one that has taken a step."""
    numbered = None if os.path.exists(place) else re.fullmatch(r"(.+)#([0-9]{1,9})", place, re.DOTALL)
    journals = journals_in(numbered[1] if numbered else place)
    jobs = [JobJournal(journal, job) for journal in journals for job in journal.jobs]
    if numbered:
        if len(journals) > 1 or not 0 < int(numbered[2]) <= len(jobs):
            raise GradfixError(f"{place} names no job. `ds-gradfix report {numbered[1]}` lists them.")
        return jobs[int(numbered[2]) - 1]
    jobs = [each for each in jobs if each.job.has_steps] or jobs
    if (engines := len({each.journal.engine for each in jobs})) > 1:
        raise GradfixError(f"{place} has {engines} engines. Name the file of one, such as {jobs[0].journal.path}.")
    latest = max(reversed(jobs), key=_start_time)
    if len(jobs) > 1:
        notes.append(f"{place} holds {len(jobs):,} jobs. The latest was compared, which is {latest.path}.")
    return latest


def _start_time(job: JobJournal) -> float:
    """Two launches may be in different time zones."""
    try:
        return datetime.strptime((job.start() or {}).get("time") or "", TIME_FORMAT).timestamp()
    except ValueError:
        return -math.inf


def _verdict(result: Diff, tolerance: float | None) -> tuple[str, list[str]]:
    """Return the headline, and the lines below it."""
    if (divergence := result.parting) is not None:
        # The texts about a skip and a setting quote the journal, which must not be able to begin a line.
        lines = (
            [divergence.text] if divergence.cause in ("skip", "settings") else re.split(r"(?<=\.) ", divergence.text)
        )
        if names := groups_of(divergence.parameters, most=3):
            lines += ("The worst first: " + ",\n  ".join(names) + ".").split("\n")
        return f"The runs diverge at step {divergence.step:,}: {_HEADLINES[divergence.cause]}.", lines
    lines = [
        f"Every tensor was compared in {result.fingerprinted_steps:,} of {counted(result.steps_compared, 'step')}, and "
        f"the gradients are within {percent(result.largest_error)} of each other.",
        f"Gradients and their norms were allowed to differ by up to {percent(result.tolerance)}.",
    ]
    if others := result.steps_beyond_tolerance:
        lines.append(f"In {counted(others, 'other step')}, only settings and skips were compared, and agree.")
    if result.shortfall is not None:
        return "Too little was compared to say that the runs agree.", [result.shortfall, *lines]
    within = "rounding" if tolerance is None else "the tolerance"
    return f"The runs agree within {within}, from step {result.first_step:,} to {result.norms_compared_until:,}.", lines
