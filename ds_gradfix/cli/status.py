"""`ds-gradfix status`"""

from __future__ import annotations

import argparse
import json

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
    print(json.dumps(report.to_dict(), indent=2) if options.json else report.table() if options.verbose else report)
    return 0
