"""Prints for all commands, so that no text from a user's file can steer the terminal or fail to encode."""

import json
import sys
from collections.abc import Iterable, Sequence

from ..terminal import fill, inert

UNUSABLE_INPUT = 2


def print_error(error: object) -> None:
    print(f"ds-gradfix: {inert(str(error))}", file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(map(inert, lines)).encode(encoding, "backslashreplace").decode(encoding))


def redraw_progress(text: str) -> None:
    """Replace the line of progress on a terminal. An empty text erases it."""
    if sys.stderr.isatty():
        print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def notes_section(notes: Sequence[str]) -> list[str]:
    lines = [line for note in notes for line in fill(note, "  - ", "    ").split("\n")]
    return ["", "Notes:", *lines] if notes else []
