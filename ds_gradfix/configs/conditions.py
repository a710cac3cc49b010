"""Says in plain words what sets some completions of a config apart from the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .completions import MODEL_FACTS, Completion

Case = dict[str, list[Any]]  # every fact in it must have one of its values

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
    """Holds sets of completions as the bits of an integer: there can be thousands, times every patch."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        self._completions = completions
        self._all = (1 << len(completions)) - 1
        self._having: dict[str, dict[Any, int]] = {}
        for index, completion in enumerate(completions):
            for fact, value in completion.assumed.items():
                masks = self._having.setdefault(fact, {})
                masks[value] = masks.get(value, 0) | 1 << index

    def cases(self, hits: Sequence[int], among: Sequence[int] | None = None) -> list[Case]:
        """A few broad cases that together hold just the completions at these positions. Empty if that is all."""
        wanted = left = sum(1 << index for index in hits)
        misses = (self._all if among is None else sum(1 << index for index in among)) & ~wanted
        cases: list[Case] = []
        for index in hits:
            if left >> index & 1:
                cases.append(self._broadened(self._completions[index], misses, left))
                left &= ~self._members(cases[-1])
        return [case for case in cases if case]

    def _members(self, case: Case) -> int:
        members = self._all
        for fact, values in case.items():
            members &= sum(self._having[fact][value] for value in values)
        return members

    def _broadened(self, seed: Completion, misses: int, left: int) -> Case:
        case = {fact: [value] for fact, value in seed.assumed.items()}
        for fact in list(case):
            without = {other: values for other, values in case.items() if other != fact}
            if not self._members(without) & misses:
                case = without
        for fact, values in case.items():
            for value in self._having[fact]:
                more = self._members({**case, fact: [value]})
                if value not in values and more & left and not more & misses:
                    values.append(value)
        return dict(sorted(case.items(), key=lambda item: item[0] in MODEL_FACTS))


def in_words(cases: Sequence[Case]) -> str:
    """Completes "Only with ..."."""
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
    either = " or ".join(map(str, sorted(values)))
    return f"ZeRO stage {either}" if fact == "stage" else either
