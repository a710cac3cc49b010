"""Prints what came from a user's files, whatever it holds and whatever the terminal can show."""

from __future__ import annotations

import sys
from collections.abc import Iterable

UNUSABLE_INPUT = 2


def print_error(error: Exception) -> None:
    print(f"ds-gradfix: {error}", file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    from ..configs.limits import inert

    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(map(inert, lines)).encode(encoding, "backslashreplace").decode(encoding))
