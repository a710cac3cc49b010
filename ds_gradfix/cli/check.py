"""`ds-gradfix check`"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from ..configs import ConfigError, LoadedConfig, read_config
from ..configs.checkpoint import PastRun
from ..configs.defects import Defect
from ..configs.report import ConfigReport, check_config
from ..configs.training_loops import KINDS
from ..errors import GradfixError
from ..folders.evidence import Evidence
from ..folders.report import FolderReport, check_export, check_folder, holds_tensors
from ..runtime.lifecycle import read_settings
from ..runtime.status import installed_libraries, installed_release
from ..terminal import fill, inert, table
from ..versions import OLDEST_RELEASE, LibraryVersions, is_too_old, tested_releases, within
from .folder_text import progress_line, render_evidence, verdict_of
from .output import UNUSABLE_INPUT, notes_section, print_error, print_json, print_lines

_NAMES_IN_FOLD = 4
_NOT_CHECKED = (
    "Not checked: the {}, script, data and unknown defects. To audit the run: DS_GRADFIX=1 DS_GRADFIX_OBSERVE=1."
)
_VERDICTS = {
    "crashes": "CRASHES or hangs",
    "may crash": "MAY CRASH or hang, depending on what the config leaves open",
    "wrong": "WRONG",
    "depends": "MAY BE WRONG, depending on what the config leaves open",
    "mistakes": "THE CONFIG HAS MISTAKES",
    "slightly off": "slightly off",
    "no known defect": "no known defect in an ordinary run",
    "stopped": "STOPPED before the first step",
    "refused": "DeepSpeed will not start",
    "not covered": "not known",
}
_PLUGINS_PART = {
    "stock": "with no sign of the plugin",
    "observed": "with the plugin only observing, so nothing was repaired",
    "repaired": "with the plugin's repairs on from the start",
    "partly repaired": "with some repairs disabled, or on only since a resume",
    "unrepaired": "with the plugin on, but none of its repairs",
    "cannot tell": "with the plugin on. Its files cannot tell what was repaired",
}
_COLUMNS = ("folder", "step", "run", "config on stock", "files")


class _Result(NamedTuple):
    """A config has only the prediction, and an export only the folder."""

    source: str
    folder: FolderReport | None
    prediction: ConfigReport | None

    @property
    def code(self) -> int:
        evidence = self.folder.evidence if self.folder else Evidence()
        if evidence.findings or (self.prediction and self.prediction.failures):
            return 1
        return 0 if evidence.is_conclusive or self.prediction else UNUSABLE_INPUT

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = self.prediction.to_dict() if self.prediction else {"config": self.source}
        if folder := self.folder:
            data["past_run"] = folder.past_run and asdict(folder.past_run)
            data["evidence"] = {"verdict": folder.evidence.verdict, **asdict(folder.evidence)}
        return {**data, "ok": not self.code}

    def lines(self, verbose: bool) -> list[str]:
        lines = render_evidence(self.folder, verbose) if self.folder else []
        if self.prediction:
            is_ruined = bool(self.folder and self.folder.evidence.findings)
            lines += [*([""] if lines else []), *render(self.prediction, verbose, is_ruined)]
        return lines

    def row(self) -> tuple[str, ...]:
        assert self.folder is not None
        past, evidence = self.folder.past_run, self.folder.evidence
        run = ("-", "-") if past is None else ("-" if past.steps is None else f"{past.steps:,}", past.plugin)
        config = self.prediction.verdict["without_plugin"] if self.prediction else "-"
        remarks = [*dict.fromkeys(each.kind for each in evidence.findings)]
        if self.prediction and self.prediction.failures:
            remarks.append("the config needs a change")
        if evidence.not_checked:
            remarks.append("some was not checked")
        return self.source, *run, config, verdict_of(self.folder) + (f" ({', '.join(remarks)})" if remarks else "")


def run(options: argparse.Namespace) -> int:
    if options.steps is not None and not 0 < options.steps <= sys.maxsize:
        raise GradfixError(f"--steps is {options.steps}, but takes the number of optimizer steps, from 1 up.")
    asked, is_single = _asked_versions(options), len(options.config) == 1
    entries, rows, gap, code = [], list[Sequence[str]](), list[str](), 0
    for source in options.config:
        is_folder = options.against is not None or holds_tensors(source)
        in_table = is_folder and not (is_single or options.verbose)
        try:
            if is_folder:
                result = _check_folder(source, options, asked)
            else:
                result = _Result(source, None, _check(read_config(source), options, asked))
        except GradfixError as error:
            if is_single:
                raise
            print_error(error)
            entries.append({"ok": False, "config": source, "error": str(error)})
            rows += [(source, "-", "-", "-", "unusable")] if in_table else []
            code = UNUSABLE_INPUT
            continue
        if in_table:
            rows.append(result.row())
        elif not options.json:
            print_lines([*gap, *result.lines(options.verbose)])
            gap = ["", ""]
        entries.append(result.to_dict())
        code = max(code, result.code)
    if options.json:
        print_json(entries[0] if is_single else entries)
    elif rows:
        print_lines([*gap, *table([_COLUMNS, *rows]), "For what was checked in each, give it alone or add --verbose."])
    return code


def _check_folder(source: str, options: argparse.Namespace, asked: dict[str, str]) -> _Result:
    try:
        with progress_line() as show:
            if options.against is not None:
                return _Result(source, check_export(Path(source), Path(options.against), show), None)
            folder = check_folder(Path(source), show)
    except OSError as error:
        raise GradfixError(f"{error.filename or source}: {error.strerror}.") from None
    if folder.checkpoint is None:
        return _Result(source, folder, None)
    try:
        loaded = replace(read_config(str(folder.checkpoint)), past_run=folder.past_run)
        return _Result(source, folder, _check(loaded, options, asked))
    except ConfigError as error:  # What the files show stands without the config.
        folder.evidence.leave_out("config", str(error))
        return _Result(source, folder, None)


def _check(loaded: LoadedConfig, options: argparse.Namespace, asked: dict[str, str]) -> ConfigReport:
    settings = read_settings({})
    release, versions = options.deepspeed, installed_libraries()
    if past := loaded.past_run:  # What is installed today says nothing about a past run.
        release = past.release.removesuffix("+unknown") if release is None else release
        versions = LibraryVersions(past.transformers if within(past.transformers or "", ">=0") else None)
    return check_config(loaded, _release(release), settings, options.steps, versions._replace(**asked), options.driver)


def _asked_versions(options: argparse.Namespace) -> dict[str, str]:
    asked = {name: version for name in LibraryVersions._fields if (version := getattr(options, name)) is not None}
    for name, version in asked.items():
        if not within(version, ">=0"):
            raise GradfixError(f"{version!a} is not a version of {name}. Give one like 1.2.3.")
    return asked


def _release(asked: str | None) -> str:
    example = f"--deepspeed {tested_releases()[-1]}"
    if asked is None:
        release = installed_release()
        if release is None:
            raise GradfixError(f"DeepSpeed is not installed. Name the release that you train with, as in {example}.")
    else:
        try:
            version = Version(asked)
        except InvalidVersion:
            raise GradfixError(f"{asked!a} is not a DeepSpeed release. Give one as in {example}.") from None
        release = next((each for each in tested_releases() if Version(each) == version), str(version))
    if is_too_old(release):
        raise ConfigError(f"DeepSpeed {release} is too old: the plugin needs {OLDEST_RELEASE} or later.")
    return release


def render(report: ConfigReport, verbose: bool = False, is_ruined: bool = False) -> list[str]:
    """Return the lines for the verdict, what will happen, what could, and what was not checked."""
    sure = [each for each in report.defects if each.outlook == "will"]
    open_ones = [each for each in report.defects if each.outlook == "depends" or (each.fails and each not in sure)]
    rest = [each for each in report.defects if each not in (*sure, *open_ones)]
    past = report.past_run
    # If the files are ruined, even an unlikely cause is worth naming. --verbose lists those anyway.
    candidates = open_ones + rest if is_ruined and not verbose else open_ones
    suspects = [each for each in candidates if each.harm == "ruin"]
    open_ones, rest = ([each for each in some if each not in suspects] for some in (open_ones, rest))

    def rows_of(defects: Sequence[Defect]) -> list[tuple[str, str]]:
        return [_row(each, past) for each in defects]

    ruin = ("What can ruin such a run", rows_of(suspects))
    certain = (f"What {'happens' if past else 'will happen'} on stock DeepSpeed, the worst first", rows_of(sure))
    is_surely_lost = any(each.harm in ("ruin", "crash") for each in sure)
    sections = [
        ("Mistakes in the config", [(each.key or "config", each.message) for each in report.mistakes if each.fails]),
        *((certain, ruin) if is_surely_lost else (ruin, certain)),
        ("What depends on the script or on values that the config leaves open", rows_of(open_ones)),
        ("What could happen", rows_of(rest) if verbose else []),
        ("Worth a look", [(each.key or "config", each.message) for each in report.mistakes if not each.fails]),
    ]
    rows = [row for title, own in sections if own for row in ("", f"{title}:", *own)]
    lines = [_subject(report), *(fill(line, "  ", "    ") for line in _verdict(report, is_ruined))]
    lines += [*table(rows, indent="  ", wrap=True), *notes_section(report.notes), ""]
    if not verbose:
        crashes, others = ([each for each in rest if each.is_rare_crash == wanted] for wanted in (True, False))
        crashes.sort(key=lambda each: not each.repaired)  # The repaired ones are those that common recipes meet.
        folds = {"more could happen": others, "could crash or hang the run": crashes}
        lines += [fill(_fold(defects, what)) for what, defects in folds.items() if defects]
    return "\n".join([*lines, fill(_NOT_CHECKED.format("model's code" if past else "model"))]).split("\n")


def _subject(report: ConfigReport) -> str:
    text = f"{report.config} on DeepSpeed {report.deepspeed}"
    if len(report.drivers) < len(KINDS):
        text += f", under {' or '.join(KINDS[kind] for kind in report.drivers)}"
    if versions := [f"{name} {version}" for name, version in report.stack.items() if version]:
        text += f" ({', '.join(versions)})"
    return inert(text)


def _verdict(report: ConfigReport, is_ruined: bool) -> Iterator[str]:
    if past := report.past_run:
        steps = "" if past.steps is None else f" at step {past.steps:,}"
        yield f"It was saved{steps} {_PLUGINS_PART[past.plugin]}."
        if is_ruined:  # A verdict from the config alone must not seem to overrule the files.
            return
        yield "Its config predicts this of a run:"
    yield f"Without the plugin: {_VERDICTS[report.verdict['without_plugin']]}."
    text = f"With the plugin (DS_GRADFIX=1): {_VERDICTS[report.verdict['with_plugin']]}."
    if count := report.failures:
        text += f" {count} {'finding needs' if count == 1 else 'findings need'} a change from you."
    yield text


def _row(defect: Defect, past: PastRun | None) -> tuple[str, str]:
    if defect.outlook == "could":
        limits = [defect.condition and f"with {defect.condition}", defect.occasion and f"if {defect.occasion}"]
        only = ", and only ".join(filter(None, limits))
    else:
        only = defect.strikes_when
    effect = f"Crash: {defect.effect}" if defect.harm == "crash" else defect.effect
    outcome = "Repaired." if defect.repaired else f"NOT repaired. {defect.remedy}"
    if past and defect.repaired:
        outcome = _past_outcome(defect.name, past)
    return defect.name, " ".join(filter(None, (effect, only and f"Only {only}.", outcome)))


def _past_outcome(patch: str, past: PastRun) -> str:
    if past.plugin == "cannot tell":
        return "The plugin has a repair, but the checkpoint cannot tell whether it was on."
    if (since := (past.repairs or {}).get(patch)) is None:
        return "The plugin has a repair, which was NOT on in this run."
    return f"Its repair is known to have been on only after step {since:,}." if since else "Repaired."


def _fold(defects: Sequence[Defect], what: str) -> str:
    """Sum up the defects that only --verbose lists."""
    names = ", ".join(each.name for each in defects[:_NAMES_IN_FOLD])
    if len(defects) > _NAMES_IN_FOLD:
        names += ", ..."
    return (
        f"{len(defects)} {what} with a special model, script or event ({names}). "
        f"The plugin repairs {sum(each.repaired for each in defects)} of them, and --verbose lists them all."
    )
