"""`ds-gradfix check`"""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from packaging.version import InvalidVersion, Version

from ..errors import GradfixError
from ..versions import OLDEST_RELEASE, LibraryVersions, is_too_old, tested_releases, within
from .output import UNUSABLE_INPUT, print_error, print_json, print_lines

if TYPE_CHECKING:
    from ..configs.report import ConfigReport

SUMMARY = "Say whether a config, a recipe or a past run trains wrongly, without the plugin and with it."
EPILOG = """examples:
  ds-gradfix check ds_config.json
  ds-gradfix check recipe.yaml --deepspeed 0.15.4 --transformers 4.47.1 --accelerate 1.2.1
  ds-gradfix check output/checkpoint-500
  ds-gradfix check configs/*.json --driver trainer --json

exit codes:
  0  clean, or the plugin repairs everything
  1  findings that the plugin does not repair
  2  unusable input"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        metavar="CONFIG",
        nargs="+",
        help="DeepSpeed's JSON, accelerate's YAML, a training recipe, a checkpoint's folder, or - for stdin",
    )
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="the release to judge by (default: the installed one)")
    for library in LibraryVersions._fields:
        parser.add_argument(f"--{library}", metavar="X.Y.Z", help="its version (default: the installed one)")
    parser.add_argument(
        "--driver", choices=("trainer", "accelerate", "deepspeed"), help="the training loop (default: any that fits)"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="the run's length, to judge a 1-bit freeze_step by")
    parser.add_argument("--verbose", action="store_true", help="also list what could happen, and when")


def run(options: argparse.Namespace) -> int:
    from .check_text import render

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
    from ..configs import read_config
    from ..configs.report import check_config
    from ..runtime.lifecycle import read_settings
    from ..runtime.status import installed_libraries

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
    from ..runtime.status import installed_release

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
