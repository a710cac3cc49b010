"""The reasons to skip a step. Each engine makes its own of each rule, and the first that objects has the word."""

from __future__ import annotations

from collections.abc import Callable

from ...settings import Settings
from ..step import Rule
from .nonfinite import NonFinite
from .spike import Spike

RULES: tuple[Callable[[Settings], Rule], ...] = (NonFinite, Spike)
