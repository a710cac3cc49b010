"""Switches the plugin on and off inside a rank, and collects what it reports."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...audit import AuditRecord
from ...messages import logger
from ...plan import PatchState
from ...runtime import lifecycle
from ...runtime.state import state_of
from ...runtime.status import status

Plugin = Mapping[str, Any]  # the arguments of apply()
PATCHED: Plugin = {}
AUDITED: Plugin = {"audit_every": 1}
OBSERVED: Plugin = {**AUDITED, "observe": True}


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


def repairs_all(plugin: Plugin | None) -> bool:
    return plugin is not None and not (plugin.get("disable") or plugin.get("observe"))


def switch_plugin(plugin: Plugin | None) -> None:
    lifecycle.unapply()
    if plugin is not None:
        lifecycle.apply(**plugin)


def latest_audit(engine: Any) -> AuditRecord | None:
    """Like `last_audit`, but it returns None for a stock engine."""
    state = state_of(engine)
    return state.audit.last if state and state.audit else None


def times_acted(engine: Any) -> dict[str, int]:
    return {name: patch.times_acted for name, patch in status(engine).patches.items()}


def reported_defects(engine: Any) -> list[str]:
    """The defects that this engine meets, and that the plugin names but does not repair."""
    return [name for name, patch in status(engine).patches.items() if patch.state == PatchState.UNSUPPORTED]
