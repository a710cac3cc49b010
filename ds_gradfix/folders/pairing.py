"""Pairs an export's tensors with a checkpoint's, although a save may add prefixes, drop an adapter's name or rename."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "base_layer", "modules_to_save"}
_LONGEST_ENDING = 12
_MOST_COMPARISONS = 200_000

Likeness = Callable[[str, str], int]  # It gives 2 for equal values, 1 for similar ones, and else 0.


def pattern_of(name: str) -> str:
    """Tensors that have the same place in different layers share a pattern."""
    return ".".join("*" if word.isdigit() else word for word in name.split("."))


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(word for word in name.split(".") if word.isdigit())


def adapter_of(name: str) -> str | None:
    """PEFT keeps each adapter's tensors under that adapter's name."""
    words = name.split(".")
    after = (then for word, then in zip(words, words[1:]) if word.startswith("lora_") or word == "modules_to_save")
    return next((word for word in after if word not in ("weight", "bias")), None)


def _grouped(names: Iterable[str], key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def by_name(exported: Collection[str], saved: Collection[str], adapter: str) -> dict[str, str]:
    """Pair equal names, and then those in the same layer that share an ending with no other, the longest first."""
    pairs, dropped = {name: name for name in exported if name in saved}, {*_WRAPPERS, adapter}

    def ending(length: int, name: str) -> Hashable:
        return _numbers(name), *[word for word in name.split(".") if word not in dropped][-length:]

    for length in range(_LONGEST_ENDING, 1, -1):
        taken, key = set(pairs.values()), functools.partial(ending, length)
        ours = _grouped((name for name in exported if name not in pairs), key)
        theirs = _grouped((name for name in saved if name not in taken), key) if ours else {}
        pairs.update((own[0], theirs[end][0]) for end, own in ours.items() if len(own) == 1 == len(theirs[end]))
    return pairs


def by_values(exported: Collection[str], saved: Collection[str], likeness: Likeness) -> Iterator[tuple[str, str]]:
    """Pair whole patterns, by the values in all layers. A tensor that is wrong in one layer so keeps its partner."""
    ours, theirs = _grouped(exported, _numbers), _grouped(saved, _numbers)
    if sum(len(own) * len(theirs[layer]) for layer, own in ours.items()) > _MOST_COMPARISONS:
        return
    candidates = [(one, other) for layer, own in ours.items() for one in own for other in theirs[layer]]
    votes: Counter[tuple[str, str]] = Counter()
    for one, other in candidates:
        votes[pattern_of(one), pattern_of(other)] += likeness(one, other)
    chosen: dict[str, str] = {}
    taken = set()
    for (one, other), count in votes.most_common():
        if count and one not in chosen and other not in taken:
            chosen[one] = other
            taken.add(other)
    yield from ((one, other) for one, other in candidates if chosen.get(pattern_of(one)) == pattern_of(other))
