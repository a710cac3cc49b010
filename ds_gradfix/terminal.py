"""Fits text to the terminal."""

from __future__ import annotations

import shutil
import textwrap


def fill(text: str, first: str = "", rest: str = "") -> str:
    """`first` leads the first line, and `rest` the others. Names and paths are never broken."""
    width = max(min(shutil.get_terminal_size((120, 0)).columns, 140), len(rest) + 30)
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
