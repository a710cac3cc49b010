"""Collects everything that `check` has to say about one config on one release."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..compat.config_rules import Refused
from ..settings import Settings
from ..versions import LibraryVersions, is_tested
from .checkpoint import PastRun
from .defects import Defect, find_defects
from .mistakes import Mistake, check_clipping, check_freeze_step, check_keys, check_optimizer_type, check_workarounds
from .possible_runs import PossibleRun, possible_runs, uncovered_optimizer
from .reader import LoadedConfig
from .training_loops import ACCELERATE, LIBRARIES, SCRIPT, possible_kinds, possible_loops

_NO_FRAMEWORK = LibraryVersions()


@dataclass(frozen=True)
class ConfigReport:
    """The result of `check` for one config. The fields are keys of its JSON."""

    config: str
    deepspeed: str
    mistakes: list[Mistake]
    defects: list[Defect]
    notes: list[str]
    stack: dict[str, str | None]  # These are the versions of the libraries that the training loops use.
    drivers: tuple[str, ...]  # These are the kinds of training loop that the run may have.
    past_run: PastRun | None

    @property
    def verdict(self) -> dict[str, str]:
        kinds = {each.kind for each in self.mistakes if each.fails}
        if blocking := kinds & {"refused", "not-covered"}:
            return dict.fromkeys(("without_plugin", "with_plugin"), blocking.pop().replace("-", " "))
        left = [each for each in self.defects if not each.repaired]
        is_stopped = any(each.stops and each.outlook == "will" for each in left)
        with_plugin = "stopped" if is_stopped else _judge(left, bool(kinds))
        return {"without_plugin": _judge(self.defects, bool(kinds)), "with_plugin": with_plugin}

    @property
    def failures(self) -> int:
        """The number of findings that the user has to deal with."""
        return sum(each.fails for each in self.mistakes) + sum(each.fails for each in self.defects)

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        for entry, defect in zip(data["defects"], self.defects):
            entry["fails"] = defect.fails
            if self.past_run:
                entry["was_repaired"] = self.past_run.was_repaired(defect.name)
        return {"ok": not self.failures, "verdict": self.verdict, **data}


def _judge(defects: list[Defect], has_mistakes: bool) -> str:
    harmful = [each for each in defects if each.harm in ("ruin", "wrong")]
    crashes = {each.outlook for each in defects if each.harm == "crash"}
    if "will" in crashes:
        return "crashes"
    if any(each.outlook == "will" for each in harmful):
        return "wrong"
    if has_mistakes:
        return "mistakes"
    if any(each.outlook == "depends" or each.fails for each in harmful):
        return "depends"
    if "depends" in crashes:
        return "may crash"
    is_off = any(each.harm == "slight" and each.outlook == "will" for each in defects)
    return "slightly off" if is_off else "no known defect"


def check_config(
    loaded: LoadedConfig,
    release: str,
    settings: Settings,
    steps: int | None = None,
    versions: LibraryVersions = _NO_FRAMEWORK,
    loop_kind: str | None = None,
) -> ConfigReport:
    """`steps` is the length of the run, where the config's scheduler does not give it."""
    config, notes = loaded.config, list(loaded.notes)
    kinds: tuple[str, ...]
    if known_kind := loop_kind or loaded.driver:
        kinds = (known_kind,)
    elif loaded.past_run:
        kinds = (ACCELERATE, SCRIPT)  # Trainer would have left its files beside the checkpoint.
    else:
        kinds = possible_kinds(config, versions, bool(loaded.accelerate_keys))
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
        runs = possible_runs(config, release)
    except Refused as refusal:
        mistakes.insert(0, Mistake("refused", "", f"DeepSpeed {release} will not start with this config. {refusal}"))
    else:
        if uncovered := uncovered_optimizer(config, release):
            key, name = uncovered
            message = f"The plugin does not cover {name}, so it repairs nothing in this run. Use plain ZeRO."
            mistakes.insert(0, Mistake("not-covered", key, message))
        else:
            loops = list(possible_loops(kinds, config, versions, loaded.asked_steps))
            runs = [PossibleRun(it.assumed, dataclasses.replace(it.run, recipe=loaded.model_facts)) for it in runs]
            defects = find_defects(runs, loops, release, settings)
            if loaded.past_run:  # It has got as far as a checkpoint, and a crash must not hide what it did wrong.
                defects = [each for each in defects if each.harm != "crash" or each.is_rare_crash]
            notes += check_workarounds(config, runs, release, settings)
    mistakes.sort(key=lambda each: not each.fails)
    used = {name: getattr(versions, name) for kind in kinds for name in LIBRARIES[kind]}
    return ConfigReport(loaded.name, release, mistakes, defects, notes, used, kinds, loaded.past_run)
