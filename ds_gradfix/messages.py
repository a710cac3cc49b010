"""The plugin's voice: the logger `ds_gradfix`, once per job."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Sequence

from .errors import GradfixError


class _StderrUnlessConfigured(logging.Handler):
    """Steps aside once the application has set up logging, so that nothing prints twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers):
            level = "" if record.levelno < logging.WARNING else f"{record.levelname}: "
            print(f"[ds_gradfix] {level}{record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("ds_gradfix")
logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def info(text: str) -> None:
    if is_first_rank():
        logger.info(text)


def warn(text: str) -> None:
    if is_first_rank():
        logger.warning(text)


def warn_or_raise(text: str, strict: bool) -> None:
    if strict:
        raise GradfixError(f"{text} (This is an error because strict is on.)")
    warn(text)


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
