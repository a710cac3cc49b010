"""Checks one case for stream races on real ranks, stock or patched."""

from __future__ import annotations

from ..harness.outcome import Outcome, failed_outcome
from ..harness.plugin import Plugin, switch_plugin
from ..harness.ranks import RanksFailed, run_ranks
from ..replay.case import Case
from .report import PLAIN_USAGE, StreamReport, Usage

_SCHEDULES_IN_A_TRIAL = 2  # every side stream late, and the default one late
_SECONDS_IN_THE_MODEL = 60
_SECONDS_ON_A_DEVICE = 180  # The ranks are spawned, and import everything anew.


def check_streams(
    case: Case,
    plugin: Plugin | None,
    usage: Usage = PLAIN_USAGE,
    schedules: int | None = None,
    on_device: bool = False,
) -> list[StreamReport]:
    """Returns one report per rank. `schedules` limits how many bad schedules run, the most telling ones first.

    On a real device, the races are forced, and only their damage shows.
    """
    seconds = _SECONDS_ON_A_DEVICE if on_device else _SECONDS_IN_THE_MODEL
    arguments = case, plugin, usage, schedules, on_device
    return run_ranks(check_in_rank, *arguments, ranks=case.ranks, seconds=seconds, on_device=on_device)


def run_stream_trial(case: Case, plugin: Plugin | None, usage: Usage = PLAIN_USAGE, on_device: bool = False) -> Outcome:
    # An audited step ends with host syncs. They would hide a race between two steps that the patch has left open.
    plugin = None if plugin is None else {"audit_every": 0, **plugin}
    try:
        reports = check_streams(case, plugin, usage, _SCHEDULES_IN_A_TRIAL, on_device)
    except RanksFailed as failure:
        return failed_outcome(failure)
    problems = dict.fromkeys(problem for report in reports for problem in report.problems)
    return Outcome(list(problems), acted=reports[0].acted)


def check_in_rank(
    case: Case, plugin: Plugin | None, usage: Usage, schedules: int | None, on_device: bool
) -> StreamReport:
    from . import runs

    if plugin is not None and not on_device:
        # It waits for the other ranks' hosts. A device goes on meanwhile, but a late stream of the model does not.
        enabled = [name for name in plugin.get("enable", ()) if name != "zero3-paths"]
        plugin = {**plugin, "enable": enabled, "disable": [*plugin.get("disable", ()), "zero3-paths"]}
    switch_plugin(plugin)
    if on_device:
        return runs.on_hardware(case, usage)
    return runs.in_the_model(case, usage, schedules)
