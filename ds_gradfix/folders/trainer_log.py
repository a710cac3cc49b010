"""Looks for the signature of a ruined run in the log that Trainer saves."""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Any

from ..utils.stored_tensors import UnreadableFile, read_small_json
from .evidence import Evidence

NAME = "trainer_state.json"
_OUR_NORM = "grad_norm_pre_clip"
# DeepSpeed gives each group with a NaN the norm -1, and reports the root of the sum of the squares.
_MARKERS = (-1.0, *(math.sqrt(groups) for groups in range(1, 9)))
_ORDINARY_LOSS = 0.1

Entry = dict[str, Any]


def judge_log(path: Path, evidence: Evidence) -> bool:
    """Return whether the plugin has written to the log."""
    try:
        history = read_small_json(path, "log_history", list)
    except UnreadableFile as problem:
        evidence.leave_out("unread", str(problem))
        return False
    entries = [each for each in history if isinstance(each, dict) and isinstance(each.get("loss"), (int, float))]
    bad = list(itertools.takewhile(_is_bad, reversed(entries)))
    zeros = list(itertools.takewhile(lambda each: each["loss"] == 0, reversed(entries)))
    if len(zeros) > max(len(bad), 1) and _is_collapse(entries[: -len(zeros)], zeros):
        bad = zeros
    # One entry may be a skipped step, and two bad norms a loss scale that is settling.
    if len(bad) >= 3 or (len(bad) == 2 and not any(map(_has_loss, bad))):
        last, since = bad[0], str(bad[-1].get("step"))[:20]
        shown = f"a loss of {last['loss']} and a grad_norm of {str(last.get('grad_norm'))[:20]}"
        evidence.find("log", f"Trainer's log shows a NaN from step {since} to its end, where it has {shown}.")
    elif bad:
        evidence.leave_out("log", "Trainer's log ends on a bad step, which may have been skipped.")
    elif 1 < len(zeros) < len(entries):
        since = str(zeros[-1].get("step"))[:20]
        evidence.leave_out("log", f"Trainer's log has a loss of 0 from step {since} on. It also logs a NaN so.")
    elif entries:
        evidence.checked.append(f"Trainer's log, with {len(entries):,} entries, does not end in NaN.")
    else:
        evidence.leave_out("log", "Trainer's log has no entry with a number for its loss.")
    return any(_OUR_NORM in each for each in entries)


def _has_loss(entry: Entry) -> bool:
    return 0 < abs(entry["loss"]) < math.inf


def _is_collapse(before: list[Entry], zeros: list[Entry]) -> bool:
    """Where no norm is logged, a NaN shows only as a sudden fall to 0. A run with rewards may fall so by right."""
    has_fallen = bool(before) and before[-1]["loss"] >= _ORDINARY_LOSS
    return has_fallen and not any(each.get("grad_norm") or "reward" in each for each in zeros)


def _is_bad(entry: Entry) -> bool:
    """A loss of 0 alone is none of the signs, since GRPO and a model that fits its data log that too."""
    if entry["loss"] != 0 and not _has_loss(entry):
        return True
    if _OUR_NORM in entry:  # The plugin's grad_norm is the one after clipping, and so often exactly 1.
        return entry[_OUR_NORM] is None and not _has_loss(entry)
    norm = entry.get("grad_norm")
    if not isinstance(norm, float):
        return False
    return not math.isfinite(norm) or any(math.isclose(norm, marker, rel_tol=1e-6) for marker in _MARKERS)
