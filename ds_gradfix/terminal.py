"""Makes text safe for the terminal, and fits it to its width."""

from __future__ import annotations

import shutil
import textwrap

NEXT_LINE = "\n  "  # how a message of ours goes on to another line


def inert(text: str) -> str:
    """Spells out control characters, so that a user's text cannot steer the terminal or fake a line of output."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def inert_message(text: str) -> str:
    """Like `inert`, but keeps a message's own indented lines. So a name or a path goes through `inert` beforehand."""
    return NEXT_LINE.join(map(inert, text.split(NEXT_LINE)))


def fill(text: str, first: str = "", rest: str = "") -> str:
    """`first` leads the first line, and `rest` the others. Names and paths are never broken."""
    width = max(min(shutil.get_terminal_size((120, 0)).columns, 140), len(rest) + 30)
    text, first = inert(text), inert(first)
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
