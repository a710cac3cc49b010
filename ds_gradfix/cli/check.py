"""`ds-gradfix check`"""

from __future__ import annotations

import argparse
import sys

from packaging.version import InvalidVersion, Version

from ..configs import read_config
from ..configs.report import ConfigReport, check_config
from ..errors import GradfixError
from ..runtime.lifecycle import read_settings
from ..runtime.status import installed_libraries, installed_release
from ..versions import OLDEST_RELEASE, LibraryVersions, is_too_old, tested_releases, within
from .check_text import render
from .output import UNUSABLE_INPUT, print_error, print_json, print_lines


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
