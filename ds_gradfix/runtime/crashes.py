"""Adds the cause and the way round it to an exception that DeepSpeed is known to raise."""

from __future__ import annotations

import logging
import re
import sys
import traceback

from .. import messages
from ..compat import adapters
from ..patches import CRASHES
from .state import EngineState

PRINTS_NOTES = sys.version_info >= (3, 11)


def explain(error: Exception, state: EngineState | None) -> None:
    """Adds a note, and leaves the type and the arguments alone, since the script may catch it and read them."""
    function = _function_of_deepspeed(error)
    if state is None or function is None:
        return
    for patch, raised_in, pattern in CRASHES:
        if function not in raised_in or not re.search(pattern, f"{type(error).__name__}: {error}"):
            continue
        # An engine without an optimizer has no run.
        is_met = patch.needed(state.run) if state.run else patch.affects[0].covers(adapters.running_release())
        text = f"{patch.summary} {patch.workaround} ({patch.name})"
        if is_met and (note := f"[ds_gradfix] {text}") not in getattr(error, "__notes__", ()):
            vars(error).setdefault("__notes__", []).append(note)
            if not PRINTS_NOTES:
                messages.say(logging.ERROR, text)


def _function_of_deepspeed(error: Exception) -> str | None:
    """Names the function of DeepSpeed's that has raised, or whose call into torch has. Any other code gives None."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("torch.", "deepspeed.utils.nvtx")):
            return frame.f_code.co_name if module.startswith("deepspeed.") else None
    return None
