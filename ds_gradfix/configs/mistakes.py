"""Finds settings that do not do what they seem to, and keys or names that DeepSpeed or accelerate does not know."""

from __future__ import annotations

import difflib
import math
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ..compat import config_rules as rules
from ..compat.config_keys import SECTION_ALIASES, known_keys, release_reads
from ..plan import PatchState, plan
from ..run_info import Family, lookup
from ..settings import Settings
from . import accelerate
from .errors import clipped, listed, quoted
from .possible_runs import PossibleRun
from .reader import LoadedConfig
from .values import AUTO, Config, is_number

WARM_UP_PERCENT = 15  # A 1-bit optimizer needs at least this share of the run for its variance to settle.
_RACE_PATCH = "overlap-comm"
_RACE_WORKAROUNDS = ("overlap_comm", "use_multi_rank_bucket_allreduce", "contiguous_gradients")
# Scripts keep keys of their own where DeepSpeed ignores them, so only a close one counts as misspelt there.
_CLOSE = 0.8
_CLOSE_WHERE_REFUSED = 0.6
_MOST_JUDGED = 100  # Each search for the nearest key takes a millisecond.
_OFTEN_CONFUSED = ("", "zero_optimization", "fp16")  # People put the keys of these sections one level off.
_COMMENT_MARKS = ("_", "#", "//")  # Strict JSON has no comments, so people put these in front of a key.
_JUDGED_ELSEWHERE = ("max_grad_norm",)
# These wrong keys are too far from the right one in spelling to be found by it.
_MEANT = dict.fromkeys(
    ("grad_clip", "grad_clipping", "gradient_clip_val", "clip_grad", "clip_grad_norm", "clip_gradients"),
    "gradient_clipping",
)


@dataclass(frozen=True)
class Mistake:
    """A remark about one key of a config. The fields are keys of `check --json`."""

    kind: str
    key: str
    message: str
    fails: bool = True  # It is False where the config may well be meant that way.


def check_clipping(config: Config, release: str) -> Iterator[Mistake]:
    limit = config.get("gradient_clipping")
    if "gradient_clipping" not in config:
        default = rules.default_clip_limit(release)
        message = (
            f"Missing, so stock DeepSpeed {release} {f'clips at {default}' if default else 'does not clip'}, "
            "whatever the script asks for. Under Trainer the plugin uses max_grad_norm. "
            'Set a number, 0 for no clipping, or "auto" under Trainer or accelerate.'
        )
        yield Mistake("missing-clipping", "gradient_clipping", message, fails=False)
    elif limit != AUTO and not is_number(limit):
        message = f"{quoted(limit)} is not a number. Give the largest norm, such as 1.0, or 0 for no clipping."
        yield Mistake("non-numeric-clipping", "gradient_clipping", message)
    if "max_grad_norm" in config:
        message = "DeepSpeed ignores this key. Its clip limit is gradient_clipping."
        yield Mistake("max-grad-norm", "max_grad_norm", message, fails=config["max_grad_norm"] != limit)
    if lookup(config, "optimizer.params.max_grad_norm") is not None:
        message = "DeepSpeed refuses this key. Its clip limit is gradient_clipping, at the top level."
        yield Mistake("max-grad-norm", "optimizer.params.max_grad_norm", message)


def check_freeze_step(config: Config, steps: int | None) -> Iterator[Mistake]:
    key = rules.FREEZE_KEYS.get(lookup(config, "optimizer.type", "").lower())
    path = f"optimizer.params.{key}"
    freeze = lookup(config, path, rules.DEFAULT_FREEZE_STEP)
    total = steps or lookup(config, "scheduler.params.total_num_steps")
    if key is None or not is_number(freeze) or not is_number(total) or abs(total) == math.inf:
        return
    least = -(-int(total) * WARM_UP_PERCENT // 100)
    if freeze < least:
        message = (
            f"{quoted(freeze)} is under {WARM_UP_PERCENT}% of the {int(total)} steps. The variance is frozen "
            f"before it has settled, which can end in NaN. Use at least {least}."
        )
        yield Mistake("early-freeze", path, message)


def check_workarounds(config: Config, runs: Sequence[PossibleRun], release: str, settings: Settings) -> Iterator[str]:
    """Note the settings that people turn off to avoid a stream race, where a patch closes that race."""
    turned_off = [f"{key}=false" for key in _RACE_WORKAROUNDS if lookup(config, f"zero_optimization.{key}") is False]
    run = next((each.run for each in runs if each.run.family is Family.ZERO12 and each.plain_model), None)
    if not turned_off or run is None:
        return
    decisions = plan(release, replace(run, overlap_comm=True, contiguous_gradients=True), settings)
    if any(each.patch.name == _RACE_PATCH and each.state is PatchState.ACTIVE for each in decisions):
        yield (
            f"{', '.join(turned_off)}: if you set this to avoid NaN, the {_RACE_PATCH} patch may make it unnecessary. "
            "No real GPU has confirmed that, so run `ds-gradfix verify` on yours before you change it."
        )


def check_keys(loaded: LoadedConfig, release: str, notes: list[str]) -> list[Mistake]:
    mistakes, unknown, ignored, other_release = [], [], [], []
    for section, key, value in _keys(loaded.config, ""):
        if key not in known_keys(section):
            unknown.append((section, key, value))
        elif not release_reads(release, _path(section, key)) and (not section or release_reads(release, section)):
            other_release.append(f"{_path(section, key)} ({known_keys(section)[key]})")
    for index, (section, key, value) in enumerate(unknown):
        path = _path(section, key)
        refused = rules.refuses_unknown_keys(release, section) and value != AUTO
        if path in _JUDGED_ELSEWHERE:
            continue
        if index < _MOST_JUDGED and (mistake := _judge(section, key, refused)):
            mistakes.append(mistake)
        elif not key.startswith(_COMMENT_MARKS):
            ignored.append(path)
    for key in [key for key in loaded.accelerate_keys if key not in accelerate.KEYS][:_MOST_JUDGED]:
        path = _path(accelerate.SECTION, key)
        if nearest := _nearest(key, accelerate.KEYS, _CLOSE):
            mistakes.append(Mistake("misspelt-key", clipped(path), f"accelerate ignores it. Did you mean {nearest}?"))
        else:
            ignored.append(path)
    if other_release:
        named = ", ".join(other_release)
        notes.append(f"Keys of other releases, which DeepSpeed {release} ignores or refuses: {named}.")
    if ignored:
        notes.append(f"Keys without effect, unless your own script reads them: {listed(ignored)}.")
    return mistakes


def check_optimizer_type(config: Config) -> Iterator[Mistake]:
    """A name that is far from every known one may be a newer optimizer of torch's, so it passes."""
    name = lookup(config, "optimizer.type")
    names = {each.lower(): each for each in rules.OPTIMIZER_TYPES}
    if name and name.lower() not in names and (nearest := _nearest(name, names, _CLOSE)):
        message = f"DeepSpeed knows no optimizer {quoted(name)}. Did you mean {names[nearest]}?"
        yield Mistake("misspelt-value", "optimizer.type", message)


def _path(section: str, key: str) -> str:
    return f"{section}.{key}" if section else key


def _keys(node: Config, section: str) -> Iterator[tuple[str, str, object]]:
    for key, value in node.items():
        yield section, key, value
        inner = _path(section, SECTION_ALIASES.get(key, key))
        if isinstance(value, dict) and key in known_keys(section) and known_keys(inner):
            yield from _keys(value, inner)


def _judge(section: str, key: str, refused: bool) -> Mistake | None:
    path = clipped(_path(section, key))
    effect = "DeepSpeed refuses this key" if refused else "DeepSpeed ignores this key"
    for home in _OFTEN_CONFUSED:
        if key in known_keys(home) and key != "enabled" and (refused or "" in (home, section)):
            place = f"in {home}" if home else "at the top level"
            return Mistake("misplaced-key", path, f"{effect} here. It belongs {place}.")
    if nearest := _nearest(key, known_keys(section), _CLOSE_WHERE_REFUSED if refused else _CLOSE):
        return Mistake("misspelt-key", path, f"{effect}. Did you mean {nearest}?")
    return Mistake("unknown-key", path, f"{effect}. Remove it.") if refused else None


def _nearest(key: str, choices: Collection[str], cutoff: float) -> str | None:
    if key.startswith(_COMMENT_MARKS):
        return None  # It was switched off on purpose.
    word = unicodedata.normalize("NFKC", key[:100]).strip().lower()
    if _MEANT.get(word) in choices:
        return _MEANT[word]
    # One wrong letter weighs more in a short key such as fp16.
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=min(cutoff, 0.75) if len(word) < 6 else cutoff)
    return close[0] if close else None
