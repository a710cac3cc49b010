"""Says in plain words what sets some of a config's possible runs apart from the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .possible_runs import MODEL_FACTS, PossibleRun

Case = dict[str, list[Any]]  # A run belongs to a case if each of these facts has one of the listed values.

_SWITCH_WORDS = {
    "moe": ("no MoE layers", "DeepSpeed's MoE layers"),
    "pipeline": ("no pipeline", "a pipeline"),
    "tensor_parallel": ("no tensor parallelism", "tensor parallelism"),
    "sequence_parallel": ("no sequence parallelism", "sequence parallelism"),
    "fused": ("an optimizer other than FusedAdam", "FusedAdam"),
    "autocast": ("no torch_autocast", "torch_autocast"),
    "clipping": ("no clipping", "clipping"),
}


class Conditions:
    """Covers a set of possible runs with a few cases, such as "fp16 and clipping".

    A set is held as the bits of an integer, since there can be thousands of runs, and every patch asks about them.
    """

    def __init__(self, runs: Sequence[PossibleRun]) -> None:
        self._runs = runs
        self._all = (1 << len(runs)) - 1
        self._runs_with: dict[str, dict[Any, int]] = {}
        for index, run in enumerate(runs):
            for fact, value in run.assumed.items():
                masks = self._runs_with.setdefault(fact, {})
                masks[value] = masks.get(value, 0) | 1 << index

    def cases(self, hits: Sequence[int], among: Sequence[int] | None = None) -> list[Case]:
        """Return cases that hold the runs at the positions `hits`, and no others of `among`. All runs need no case."""
        wanted = left = sum(1 << index for index in hits)
        misses = (self._all if among is None else sum(1 << index for index in among)) & ~wanted
        cases: list[Case] = []
        for index in hits:
            if left >> index & 1:
                cases.append(self._broadened(self._runs[index], misses, left))
                left &= ~self._members(cases[-1])
        return [case for case in cases if case]

    def _members(self, case: Case) -> int:
        members = self._all
        for fact, values in case.items():
            members &= sum(self._runs_with[fact][value] for value in values)
        return members

    def _broadened(self, seed: PossibleRun, misses: int, left: int) -> Case:
        """Start from one run, then drop facts and add values for as long as none of `misses` gets in."""
        case = {fact: [value] for fact, value in seed.assumed.items()}
        for fact in list(case):
            without = {other: values for other, values in case.items() if other != fact}
            if not self._members(without) & misses:
                case = without
        for fact, values in case.items():
            for value in self._runs_with[fact]:
                more = self._members({**case, fact: [value]})
                if value not in values and more & left and not more & misses:
                    values.append(value)
        return dict(sorted(case.items(), key=lambda item: item[0] in MODEL_FACTS))


def describe_cases(cases: Sequence[Case]) -> str:
    """Return words that can follow "Only with"."""
    return ", or with ".join(" and ".join(_words(*item) for item in case.items()) for case in cases)


def _words(fact: str, values: list[Any]) -> str:
    if fact in _SWITCH_WORDS:
        return _SWITCH_WORDS[fact][values[0]]
    if fact == "offload":
        return "no optimizer offload" if values == ["none"] else "optimizer offload"
    if fact == "accumulation":
        if max(values) > 2 and min(values) > 1:
            return "gradient accumulation" if 2 in values else "more than 2 accumulation steps"
        counts = " or ".join(str(count) if count <= 2 else "more than 2" for count in sorted(values))
        return "no gradient accumulation" if values == [1] else f"{counts} accumulation steps"
    names = map(str, sorted(values))
    return f"ZeRO-{'/'.join(names)}" if fact == "stage" else " or ".join(names)
