"""`ds-gradfix check`"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence

from packaging.version import InvalidVersion, Version

from ..configs import read_config
from ..configs.defects import Defect
from ..configs.report import ConfigReport, check_config
from ..configs.training_loops import KINDS
from ..errors import GradfixError
from ..runtime.lifecycle import read_settings
from ..runtime.status import installed_libraries, installed_release
from ..terminal import fill, inert, table
from ..versions import OLDEST_RELEASE, LibraryVersions, is_too_old, tested_releases, within
from .output import UNUSABLE_INPUT, notes_section, print_error, print_json, print_lines

_NAMES_IN_FOLD = 4
_NOT_CHECKED = (
    "Not checked: the model, script, data and unknown defects. To audit the run: DS_GRADFIX=1 DS_GRADFIX_OBSERVE=1."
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


def run(options: argparse.Namespace) -> int:
    if options.steps is not None and not 0 < options.steps <= sys.maxsize:
        raise GradfixError(f"--steps is {options.steps}, but takes the number of optimizer steps, from 1 up.")
    asked, is_single = _asked_versions(options), len(options.config) == 1
    entries, code = [], 0
    for source in options.config:
        try:
            report = _check(source, options, asked)
        except GradfixError as error:
            if is_single:
                raise
            print_error(error)
            entries.append({"ok": False, "config": source, "error": str(error)})
            code = UNUSABLE_INPUT
            continue
        if not options.json:
            lines = render(report, options.verbose)
            print_lines(["", "", *lines] if entries else lines)
        entries.append(report.to_dict())
        code = max(code, int(bool(report.failures)))
    if options.json:
        print_json(entries[0] if is_single else entries)
    return code


def _check(source: str, options: argparse.Namespace, asked: dict[str, str]) -> ConfigReport:
    settings, loaded = read_settings({}), read_config(source)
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
        raise GradfixError(f"DeepSpeed {release} is too old: the plugin needs {OLDEST_RELEASE} or later.")
    return release


def render(report: ConfigReport, verbose: bool = False) -> list[str]:
    """Return the lines for the verdict, what will happen, what could, and what was not checked."""
    sure = [each for each in report.defects if each.outlook == "will"]
    open_ones = [each for each in report.defects if each.outlook == "depends" or (each.fails and each not in sure)]
    rest = [each for each in report.defects if each not in (*sure, *open_ones)]
    tense = "happened" if report.past_run else "will happen"
    sections = {
        "Mistakes in the config": [(each.key or "config", each.message) for each in report.mistakes if each.fails],
        f"What {tense} on stock DeepSpeed, the worst first": list(map(_row, sure)),
        "What depends on the script or on values that the config leaves open": list(map(_row, open_ones)),
        "What could happen": list(map(_row, rest)) if verbose else [],
        "Worth a look": [(each.key or "config", each.message) for each in report.mistakes if not each.fails],
    }
    rows = [row for title, own in sections.items() if own for row in ("", f"{title}:", *own)]
    lines = [_subject(report), *(fill(line, "  ", "    ") for line in _verdict(report))]
    lines += [*table(rows, indent="  ", wrap=True), *notes_section(report.notes), ""]
    if not verbose:
        crashes, others = ([each for each in rest if each.is_rare_crash == wanted] for wanted in (True, False))
        crashes.sort(key=lambda each: not each.repaired)  # The repaired ones are those that common recipes meet.
        folds = {"more could happen": others, "could crash or hang the run": crashes}
        lines += [fill(_fold(defects, what)) for what, defects in folds.items() if defects]
    return "\n".join([*lines, fill(_NOT_CHECKED)]).split("\n")


def _subject(report: ConfigReport) -> str:
    text = f"{report.config} on DeepSpeed {report.deepspeed}"
    if len(report.drivers) < len(KINDS):
        text += f", under {' or '.join(KINDS[kind] for kind in report.drivers)}"
    if versions := [f"{name} {version}" for name, version in report.stack.items() if version]:
        text += f" ({', '.join(versions)})"
    return inert(text)


def _verdict(report: ConfigReport) -> Iterator[str]:
    if past := report.past_run:
        steps = "" if past.steps is None else f" at step {past.steps:,}"
        yield f"It was saved{steps} {'with' if past.had_plugin else 'with no sign of'} the plugin."
    yield f"Without the plugin: {_VERDICTS[report.verdict['without_plugin']]}."
    text = f"With the plugin (DS_GRADFIX=1): {_VERDICTS[report.verdict['with_plugin']]}."
    if count := report.failures:
        text += f" {count} {'finding needs' if count == 1 else 'findings need'} a change from you."
    yield text


def _row(defect: Defect) -> tuple[str, str]:
    if defect.outlook == "could":
        limits = [defect.condition and f"with {defect.condition}", defect.occasion and f"if {defect.occasion}"]
        only = ", and only ".join(filter(None, limits))
    else:
        only = defect.strikes_when
    effect = f"Crash: {defect.effect}" if defect.harm == "crash" else defect.effect
    outcome = "Repaired." if defect.repaired else f"NOT repaired. {defect.remedy}"
    return defect.name, " ".join(filter(None, (effect, only and f"Only {only}.", outcome)))


def _fold(defects: Sequence[Defect], what: str) -> str:
    """Sum up the defects that only --verbose lists."""
    names = ", ".join(each.name for each in defects[:_NAMES_IN_FOLD])
    if len(defects) > _NAMES_IN_FOLD:
        names += ", ..."
    return (
        f"{len(defects)} {what} with a special model, script or event ({names}). "
        f"The plugin repairs {sum(each.repaired for each in defects)} of them, and --verbose lists them all."
    )
