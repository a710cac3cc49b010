"""Everything that `check` has to say about one config on one release."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..compat.config_rules import Refused
from ..facts import Stack, is_tested
from ..settings import Settings
from .completions import complete, uncovered_optimizer, under_frameworks
from .defects import Defect, find_defects
from .finding import Mistake
from .mistakes import check_clipping, check_freeze_step, check_workarounds
from .reader import LoadedConfig
from .spelling import check_keys, check_optimizer_type

_NO_FRAMEWORK = Stack()


@dataclass(frozen=True)
class Report:
    config: str
    deepspeed: str
    mistakes: list[Mistake]
    defects: list[Defect]
    notes: list[str]

    @property
    def failures(self) -> int:
        """How many findings the user has to deal with."""
        return sum(each.fails for each in self.mistakes) + sum(each.fails for each in self.defects)

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        for entry, defect in zip(data["defects"], self.defects):
            entry["fails"] = defect.fails
        return {"ok": not self.failures, **data}


def check_config(
    loaded: LoadedConfig, release: str, settings: Settings, steps: int | None = None, stack: Stack = _NO_FRAMEWORK
) -> Report:
    """`steps` is the length of the run, where the config's scheduler does not give it."""
    config, notes = loaded.config, list(loaded.notes)
    if not is_tested(release):
        notes.append(
            f"DeepSpeed {release} has not been tested with this plugin, so every defect that it may still have "
            "is listed. `ds-gradfix verify` shows which it has."
        )
    mistakes = check_keys(loaded, release, notes)
    mistakes += check_optimizer_type(config)
    mistakes += check_clipping(config, release)
    mistakes += check_freeze_step(config, steps)
    defects = []
    try:
        completions = complete(config, release)
    except Refused as refusal:
        mistakes.insert(0, Mistake("refused", "", f"DeepSpeed {release} will not start with this config. {refusal}"))
    else:
        if uncovered := uncovered_optimizer(config, release):
            key, name = uncovered
            message = f"The plugin does not cover {name}, so it repairs nothing in this run. Use plain ZeRO."
            mistakes.insert(0, Mistake("not-covered", key, message))
        else:
            defects = find_defects(completions, release, settings, lambda run: under_frameworks(run, config, stack))
            notes += check_workarounds(config, completions, release, settings)
    return Report(loaded.name, release, sorted(mistakes, key=lambda each: not each.fails), defects, notes)
