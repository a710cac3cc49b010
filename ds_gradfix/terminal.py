"""Makes text safe for the terminal, and lays out paragraphs and tables."""

import shutil
import textwrap
from collections.abc import Sequence

NEXT_LINE = "\n  "  # Each further line of one of our messages starts with this.
_WIDEST_NAME = 24


def inert(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal or fake a line of output."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def inert_message(text: str) -> str:
    """Like `inert`, but keep a message's own indented lines. Pass a name or a path through `inert` beforehand."""
    return NEXT_LINE.join(map(inert, text.split(NEXT_LINE)))


def fill(text: str, first: str = "", rest: str = "") -> str:
    """Wrap the text, with `first` before the first line and `rest` before the others. Words are never broken."""
    width = max(min(shutil.get_terminal_size((120, 0)).columns, 140), len(rest) + 30)
    text, first = inert(text), inert(first)
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def table(rows: Sequence[Sequence[str]], indent: str = "", wrap: bool = False) -> list[str]:
    """Return the lines of a table. A tuple is a row of cells, and a string is a heading that starts at the margin.

    With `wrap`, the last column is wrapped to the terminal, and a long first cell gets a line to itself to leave room.
    """
    rows = [inert(row) if isinstance(row, str) else tuple(map(inert, row)) for row in rows]
    columns = [list(map(len, column)) for column in zip(*(row for row in rows if isinstance(row, tuple)))]
    if wrap and columns:
        columns[0] = [length for length in columns[0] if length <= _WIDEST_NAME]
    widths = [max(lengths, default=0) + 2 for lengths in columns]
    lines = []
    for row in rows:
        if isinstance(row, str):
            lines.append(row)
            continue
        *cells, last = row
        if wrap and len(cells[0]) > _WIDEST_NAME:
            lines.append(indent + cells[0])
            cells[0] = ""
        lead = indent + "".join(map(str.ljust, cells, widths))
        lines += fill(last, lead, " " * len(lead)).split("\n") if wrap and last else [lead + last]
    return lines
