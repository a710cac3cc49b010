"""`ds-gradfix status`"""

import argparse

from ..runtime.status import status
from .output import print_json, print_lines


def run(options: argparse.Namespace) -> int:
    report = status()
    if options.json:
        print_json(report.to_dict())
    else:
        print_lines((report.table() if options.verbose else str(report)).split("\n"))
    return 0
