"""Decides which steps are audited or fingerprinted."""

FIRST_STEPS = 3
# A fault that begins early then shows within as many steps again. These add under 0.5% to a run of 1,000 steps.
_EARLY_STEPS = (16, 32, 64, 128, 256, 512)


class Schedule:
    """The first few steps are due, some early ones, and each multiple of `every`. With 0, none is."""

    def __init__(self, every: int) -> None:
        self._every, self._steps_due = every, FIRST_STEPS

    @property
    def is_due(self) -> bool:
        """Whether the step under way is due."""
        return bool(self._every and self._steps_due)

    def note_step(self, number: int, skipped: bool) -> None:
        """A skipped step passes its turn on."""
        if self.is_due and not skipped:
            self._steps_due -= 1
        if self._every and ((number + 1) % self._every == 0 or (number + 1 in _EARLY_STEPS and number < self._every)):
            self.add_next_step()

    def add_next_step(self) -> None:
        self._steps_due = self._steps_due or 1
