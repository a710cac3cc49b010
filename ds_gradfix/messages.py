"""Sends the plugin's messages to the logger `ds_gradfix`. Most come from the first rank only."""

import logging
import os
import sys
from collections.abc import Sequence

from .errors import GradfixError
from .terminal import inert_message


class _StderrUnlessConfigured(logging.Handler):
    """Prints a message unless the application's own logging shows it, so that nothing prints twice."""

    def emit(self, record: logging.LogRecord) -> None:
        inherited = logging.root.handlers if logger.propagate else ()
        if len(logger.handlers) == 1 and not any(_shows(handler, record) for handler in inherited):
            level = "" if record.levelno < logging.WARNING else f"{record.levelname}: "
            print(f"[ds_gradfix] {level}{record.getMessage()}", file=sys.stderr, flush=True)


def _shows(handler: logging.Handler, record: logging.LogRecord) -> bool:
    if record.levelno < handler.level or not handler.filter(record) or isinstance(handler, logging.NullHandler):
        return False
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return not isinstance(handler, logging.StreamHandler) or any(handler.stream is each for each in consoles)


_is_new = "ds_gradfix" not in logging.root.manager.loggerDict
logger = logging.getLogger("ds_gradfix")
if _is_new:
    logger.filters.clear()  # axolotl's logger class adds a filter that drops other packages' messages.
logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def say(level: int, text: str) -> None:
    """Log from this rank, whichever it is. Every message passes through here."""
    logger.disabled = False  # logging.config turns off every logger that it does not list.
    logger.log(level, inert_message(text))


def info(text: str) -> None:
    if is_first_rank():
        say(logging.INFO, text)


def warn(text: str) -> None:
    if is_first_rank():
        say(logging.WARNING, text)


def warn_or_raise(text: str, strict: bool) -> None:
    if strict:
        raise GradfixError(f"{text} (This is an error because strict is on.)")
    warn(text)


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
