"""`ds-gradfix check`"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING

from ..errors import GradfixError

if TYPE_CHECKING:
    from ..configs.defects import Defect
    from ..configs.report import Report
    from ..facts import Stack

SUMMARY = "List the defects that a config meets on a DeepSpeed release, and the mistakes in it."
EPILOG = """examples:
  ds-gradfix check ds_config.json
  ds-gradfix check accelerate.yaml --deepspeed 0.18.4
  ds-gradfix check onebit.json --steps 20000
  cat ds_config.json | ds-gradfix check - --json

exit codes:
  0  clean, or the plugin repairs everything
  1  findings that the plugin does not repair
  2  unusable input"""

_Row = tuple[str, str]
_WIDEST_NAME = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="DeepSpeed's JSON, accelerate's YAML, base64, or - for stdin")
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="the release to judge by (default: the installed one)")
    parser.add_argument("--transformers", metavar="X.Y.Z", help="likewise, for the defects under Trainer")
    parser.add_argument("--accelerate", metavar="X.Y.Z", help="likewise, for the defects under Trainer and accelerate")
    parser.add_argument("--steps", type=int, metavar="N", help="the run's length, to judge a 1-bit freeze_step by")


def run(options: argparse.Namespace) -> int:
    from ..configs import read_config
    from ..configs.report import check_config
    from ..integrations import INTEGRATION_NAMES
    from ..patches import PATCH_NAMES
    from ..settings import load_settings

    if options.steps is not None and not 0 < options.steps <= sys.maxsize:
        raise GradfixError(f"--steps is {options.steps}, but takes the number of optimizer steps, from 1 up.")
    release, settings = _release(options.deepspeed), load_settings({}, os.environ, PATCH_NAMES, INTEGRATION_NAMES)
    report = check_config(read_config(options.config), release, settings, options.steps, _stack(options))
    text = json.dumps(report.to_dict(), indent=2) if options.json else render(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 1 if report.failures else 0


def _stack(options: argparse.Namespace) -> Stack:
    from ..facts import Stack, within
    from ..runtime.status import installed_stack

    asked = {name: version for name in Stack._fields if (version := getattr(options, name)) is not None}
    for name, version in asked.items():
        if not within(version, ">=0"):
            raise GradfixError(f"{version!a} is not a version of {name}. Give one like 1.2.3.")
    stack = installed_stack()._replace(**asked)
    if "transformers" in asked and stack.accelerate is None:
        raise GradfixError("Trainer needs accelerate, which is not installed. Name its version with --accelerate.")
    return stack


def _release(asked: str | None) -> str:
    from packaging.version import InvalidVersion, Version

    from ..facts import OLDEST_RELEASE, is_too_old, tested_releases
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


def render(report: Report) -> str:
    defects = report.defects
    mistakes = [(each.key or "config", each.message, each.fails) for each in report.mistakes]
    general = [each for each in defects if not (each.needs_parallelism or each.needs_trait)]
    blocks = {
        "Mistakes in the config": [(key, message) for key, message, fails in mistakes if fails],
        "Defects that the plugin does NOT repair": [_row(each) for each in general if not each.repaired],
        "Defects of this config, repaired by the patch named": [
            _row(each) for each in general if each.repaired and each.certain
        ],
        'Defects that depend on "auto" values or on the script, repaired by the patch named': [
            _row(each) for each in general if each.repaired and not each.certain
        ],
        "Defects of special models only": [_brief_row(each) for each in defects if each not in general],
        "Worth a look": [(key, message) for key, message, fails in mistakes if not fails],
    }
    names = [name for rows in blocks.values() for name, _ in rows if len(name) <= _WIDEST_NAME]
    indent = " " * (max(map(len, names), default=0) + 4)
    lines = [f"{report.config} on DeepSpeed {report.deepspeed}"]
    for title, rows in blocks.items():
        lines += ["", f"{title}:"] if rows else []
        for name, text in rows:
            if len(name) > _WIDEST_NAME:
                lines += [f"  {name}", _fill(text, indent, indent)]
            else:
                lines.append(_fill(text, f"  {name}".ljust(len(indent)), indent))
    if report.notes:
        lines += ["", "Notes:", *(_fill(note, "  - ", "    ") for note in report.notes)]
    return "\n".join([*lines, "", _fill(_verdict(report), "", "")])


def _fill(text: str, first: str, rest: str) -> str:
    width = min(max(shutil.get_terminal_size((120, 0)).columns, len(rest) + 30), 140)
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def _row(defect: Defect) -> _Row:
    limits = [
        f"with {defect.condition}" if defect.condition else "",
        f"if {defect.occasion}" if defect.occasion else "",
    ]
    only = f"Only {', and only '.join(filter(None, limits))}." if any(limits) else ""
    return defect.name, " ".join(filter(None, (defect.effect, only, defect.remedy)))


def _brief_row(defect: Defect) -> _Row:
    outcome = "repaired." if defect.repaired else f"NOT repaired. {defect.effect} {defect.remedy}"
    limits = [defect.condition and f"with {defect.condition}", f"if {defect.occasion}" if defect.needs_trait else ""]
    only = ", and ".join(filter(None, limits))
    return defect.name, f"{only[:1].upper()}{only[1:]}: {outcome}"


def _verdict(report: Report) -> str:
    if count := report.failures:
        return f"{count} {'finding needs' if count == 1 else 'findings need'} a change from you."
    if not report.defects:
        return "No known defect."
    unless = ", unless you train such a special model" if not all(each.repaired for each in report.defects) else ""
    return f"With the plugin on (DS_GRADFIX=1), no known defect remains{unless}."
