"""The `ds-gradfix` command. Each subcommand is a module with run(), which is imported only when it is asked for."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..errors import GradfixError
from .arguments import make_parser
from .output import UNUSABLE_INPUT, print_error

INTERRUPTED, BROKEN_PIPE = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        code: int = import_module(f"{__name__}.{options.command}").run(options)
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
