"""Finds keys and names that DeepSpeed or accelerate does not know, and suggests the right ones."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Collection, Iterator

from ..compat.config_keys import SECTION_ALIASES, known_keys, release_reads
from ..compat.config_rules import OPTIMIZER_TYPES, refuses_unknown_keys
from ..run_info import lookup
from . import accelerate
from .errors import clipped, listed, quoted
from .mistakes import Mistake
from .reader import LoadedConfig
from .values import AUTO, Config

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


def check_keys(loaded: LoadedConfig, release: str, notes: list[str]) -> list[Mistake]:
    mistakes, unknown, ignored, other_release = [], [], [], []
    for section, key, value in _keys(loaded.config, ""):
        if key not in known_keys(section):
            unknown.append((section, key, value))
        elif not release_reads(release, _path(section, key)) and (not section or release_reads(release, section)):
            other_release.append(f"{_path(section, key)} ({known_keys(section)[key]})")
    for index, (section, key, value) in enumerate(unknown):
        path = _path(section, key)
        refused = refuses_unknown_keys(release, section) and value != AUTO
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
    names = {each.lower(): each for each in OPTIMIZER_TYPES}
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
