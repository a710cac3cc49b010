"""Which steps are looked at closely: the first few, the first after a load, and every so many."""

from __future__ import annotations

FIRST_STEPS = 3


class Schedule:
    def __init__(self, every: int) -> None:
        self._every, self._owed = every, FIRST_STEPS

    @property
    def is_due(self) -> bool:
        """For the step under way."""
        return bool(self._every and self._owed)

    def note_step(self, number: int, skipped: bool) -> None:
        """A skipped step passes its turn on."""
        self._owed -= self.is_due and not skipped
        if self._every and (number + 1) % self._every == 0:
            self._owed = self._owed or 1

    def note_load(self) -> None:
        self._owed = self._owed or 1
