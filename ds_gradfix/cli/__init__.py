"""The `ds-gradfix` command.

Each subcommand is a module with SUMMARY, EPILOG, add_arguments() and run(). All of them are imported to build the help,
so they import the larger parts of the package only when they run.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..errors import GradfixError
from ..terminal import inert
from ..version import __version__
from . import check, diff, report, status, verify
from .output import UNUSABLE_INPUT, print_error

COMMANDS = {"status": status, "check": check, "verify": verify, "report": report, "diff": diff}
INTERRUPTED, BROKEN_PIPE = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(inert(message))  # The message may quote an argument.


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="ds-gradfix", description="Makes DeepSpeed's gradient path right.")
    parser.add_argument("--version", action="version", version=f"ds_gradfix {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.SUMMARY,
            epilog=module.EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
    options = parser.parse_args(arguments)
    try:
        code: int = COMMANDS[options.command].run(options)
        sys.stdout.flush()
        return code
    except GradfixError as error:
        print_error(error)
        return UNUSABLE_INPUT
    except MemoryError:
        print_error("The input needs more memory than this process may use.")
        return UNUSABLE_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail again.
        return BROKEN_PIPE
