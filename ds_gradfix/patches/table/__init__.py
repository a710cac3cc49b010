"""The table of defects that need no module and no page of their own. rows.py explains its kinds of row."""

from importlib import import_module

from ..patch import Patch

TOPICS = ("schedules", "optimizers", "precision", "zero", "layers", "trainer", "loops")
TABLE: tuple[Patch, ...] = tuple(row for topic in TOPICS for row in import_module(f"{__name__}.{topic}").ROWS)
