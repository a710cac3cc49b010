"""Switches the plugin on and off inside a rank, and listens to it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...messages import logger
from ...plan import State
from ...runtime import lifecycle
from ...runtime.status import status

Plugin = Mapping[str, Any]  # the arguments of apply()
PATCHED: Plugin = {}


@contextmanager
def captured_messages(level: int = logging.WARNING) -> Iterator[list[str]]:
    texts: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            texts.append(record.getMessage())

    handler = Collector(level)
    logger.addHandler(handler)
    try:
        yield texts
    finally:
        logger.removeHandler(handler)


def switch_plugin(plugin: Plugin | None) -> None:
    lifecycle.unapply()
    if plugin is not None:
        lifecycle.apply(**plugin)


def reported_defects(engine: Any) -> list[str]:
    """Those that this engine meets, and that the plugin only names."""
    return [name for name, patch in status(engine).patches.items() if patch.state == State.UNSUPPORTED]
