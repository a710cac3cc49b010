"""Every command prints through here, whatever a user's files hold and whatever the terminal can show."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from ..terminal import inert

UNUSABLE_INPUT = 2


def print_error(error: object) -> None:
    print(f"ds-gradfix: {inert(str(error))}", file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(map(inert, lines)).encode(encoding, "backslashreplace").decode(encoding))
