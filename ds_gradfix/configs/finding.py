"""The shape of a remark about a config."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Mistake:
    kind: str
    key: str
    message: str
    fails: bool = True  # False where the config may well be meant that way
