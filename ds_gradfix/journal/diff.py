"""Goes through two journals side by side, and says whether the runs agree and enough of them was compared."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator

from .comparison import Comparison, Diff, Step
from .format import Record
from .reader import JobJournal, JournalError, counted, name_run
from .redaction import differing_keys, redacted_config


def _steps_of(name: str, journal: JobJournal) -> Iterator[tuple[int, str, Step]]:
    """A resume goes with the step that follows it."""
    records = (record for record in journal if record["type"] in ("step", "fingerprints", "resume"))
    for number, own in itertools.groupby(records, lambda record: record["step"] + (record["type"] == "resume")):
        if "step" in (step := {record["type"]: record for record in own}):
            yield number, name, step


def _merged_steps(a: JobJournal, b: JobJournal) -> Iterator[tuple[int, dict[str, Step]]]:
    """Yields each step's number, with its records under "A", "B" or both."""
    merged = heapq.merge(_steps_of("A", a), _steps_of("B", b), key=lambda each: each[0])
    for number, same in itertools.groupby(merged, lambda each: each[0]):
        yield number, {name: step for _, name, step in same}


def _start_of(journal: JobJournal) -> Record:
    if journal.job.is_mixed:
        raise JournalError(f"{journal.path} holds the records of jobs that ran at the same time. Run one again.")
    if (start := journal.start()) is None:
        raise JournalError(f"{journal.path} has no start record. Join its earlier part to it with `cat`.")
    return start


def _config_differences(*starts: Record) -> list[str]:
    """The first journals of version 1 hold a config as it was given, so it is redacted again."""
    on_deepspeed = [bool(each["releases"].get("deepspeed")) for each in starts]
    if on_deepspeed[0] != on_deepspeed[1]:
        return []
    one, other = (redacted_config(each.get("config") or {}, with_deepspeed=on_deepspeed[0]) for each in starts)
    return list(differing_keys(one, other))


def diff_of(a: JobJournal, b: JobJournal, tolerance: float | None = None, steps: int | None = None) -> Diff:
    """Compares so many steps from the first that both runs have, or else all from there on."""
    starts, earlier, lacking = (_start_of(a), _start_of(b)), Counter[str](), Counter[str]()
    result = Diff(name_run(starts[0]), name_run(starts[1]), config_differences=_config_differences(*starts))
    comparison = Comparison(starts[0]["run"], starts[1]["run"], result, tolerance)
    for number, own in _merged_steps(a, b):
        if steps is not None and result.first_step is not None and number >= result.first_step + steps:
            break
        if len(own) == 1:
            (earlier if result.first_step is None else lacking).update(own.keys())
            continue
        result.first_step, result.last_step = result.first_step or number, number
        result.parting = comparison.see(number, own["A"], own["B"])
        if result.parting is not None:
            result.agree = False
            return result
    if result.first_step is None:
        raise JournalError(f"{a.path} and {b.path} have no step in common.")
    if not result.fingerprinted_steps:
        raise JournalError(f"{a.path} and {b.path} have no fingerprinted step in common. Run both with audit_every=1.")
    result.notes += [f"{name} has {counted(count, 'earlier step')}." for name, count in earlier.items()]
    result.shortfall = _shortfall(result, lacking, steps)
    result.agree = result.shortfall is None
    return result


def _shortfall(result: Diff, lacking: Counter[str], steps: int | None) -> str | None:
    if lacking:
        extra = " ".join(
            f"{name} has {counted(count, 'step')} that the other lacks." for name, count in lacking.items()
        )
        return extra if steps else f"{extra} If that is meant, give the number of steps to compare as --steps."
    if steps is None or result.steps_compared >= steps:
        return None
    text = f"--steps asks for {steps:,}, and gradients were compared in {counted(result.steps_compared, 'step')}."
    if result.steps_beyond_tolerance:
        text += " Right runs may drift too far apart after that. To go on, give a --tolerance."
    return text
