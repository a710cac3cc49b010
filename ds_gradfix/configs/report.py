"""Everything that `check` has to say about one config on one release."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..compat.config_rules import Refused
from ..settings import Settings
from ..versions import LibraryVersions, is_tested
from .checkpoint import PastRun
from .completions import complete, uncovered_optimizer
from .defects import Defect, find_defects
from .finding import Mistake
from .mistakes import check_clipping, check_freeze_step, check_workarounds
from .reader import LoadedConfig
from .spelling import check_keys, check_optimizer_type
from .training_loops import ACCELERATE, SCRIPT, TRAINER, possible_kinds, training_loops_of

_NO_FRAMEWORK = LibraryVersions()


@dataclass(frozen=True)
class ConfigReport:
    config: str
    deepspeed: str
    mistakes: list[Mistake]
    defects: list[Defect]
    notes: list[str]
    stack: dict[str, str | None] = dataclasses.field(default_factory=dict)  # as far as a driver uses it
    drivers: tuple[str, ...] = ()
    past_run: PastRun | None = None

    @property
    def verdict(self) -> dict[str, str]:
        kinds = {each.kind for each in self.mistakes if each.fails}
        if ended := kinds & {"refused", "not-covered"}:
            return dict.fromkeys(("without_plugin", "with_plugin"), ended.pop().replace("-", " "))
        left = [each for each in self.defects if not each.repaired]
        is_stopped = any(each.stops and each.outlook == "will" for each in left)
        with_plugin = "stopped" if is_stopped else _judge(left, bool(kinds))
        return {"without_plugin": _judge(self.defects, bool(kinds)), "with_plugin": with_plugin}

    @property
    def failures(self) -> int:
        """How many findings the user has to deal with."""
        return sum(each.fails for each in self.mistakes) + sum(each.fails for each in self.defects)

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        for entry, defect in zip(data["defects"], self.defects):
            entry["fails"] = defect.fails
        return {"ok": not self.failures, "verdict": self.verdict, **data}


def _judge(defects: list[Defect], has_mistakes: bool) -> str:
    harmful = [each for each in defects if each.harm in ("ruin", "wrong")]
    if any(each.outlook == "will" for each in harmful):
        return "wrong"
    if has_mistakes:
        return "mistakes"
    if any(each.outlook == "depends" or each.fails for each in harmful):
        return "depends"
    is_off = any(each.harm == "slight" and each.outlook == "will" for each in defects)
    return "slightly off" if is_off else "no known defect"


def check_config(
    loaded: LoadedConfig,
    release: str,
    settings: Settings,
    steps: int | None = None,
    stack: LibraryVersions = _NO_FRAMEWORK,
    driver: str | None = None,
) -> ConfigReport:
    """`steps` is the length of the run, where the config's scheduler does not give it."""
    config, notes, driver = loaded.config, list(loaded.notes), driver or loaded.driver
    untold = (ACCELERATE, SCRIPT) if loaded.past_run else possible_kinds(config, stack, bool(loaded.accelerate_keys))
    kinds = (driver,) if driver else untold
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
            defects = find_defects(
                completions, release, settings, list(training_loops_of(kinds, config, stack, loaded.asked_steps))
            )
            notes += check_workarounds(config, completions, release, settings)
    mistakes.sort(key=lambda each: not each.fails)
    used = {"transformers": TRAINER in kinds, "accelerate": kinds != (SCRIPT,)}
    versions = {name: version for name, version in stack._asdict().items() if used[name]}
    return ConfigReport(loaded.name, release, mistakes, defects, notes, versions, kinds, loaded.past_run)
