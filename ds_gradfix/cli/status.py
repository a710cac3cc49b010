"""`ds-gradfix status`"""

from __future__ import annotations

import argparse

from .output import print_json, print_lines

SUMMARY = "Show which patches the installed DeepSpeed release needs."
EPILOG = """examples:
  ds-gradfix status
  ds-gradfix status --verbose
  DS_GRADFIX=1 DS_GRADFIX_DISABLE=init-step ds-gradfix status --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="list every patch and integration, with its reason")


def run(options: argparse.Namespace) -> int:
    from ..runtime.status import status

    report = status()
    if options.json:
        print_json(report.to_dict())
    else:
        print_lines((report.table() if options.verbose else str(report)).split("\n"))
    return 0
