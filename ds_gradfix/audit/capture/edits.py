"""Notices gradients that the script changes between its calls into DeepSpeed."""

from ...compat.optimizers.adapter import OptimizerAdapter
from ...fingerprint.bits import Checksums
from ...fingerprint.sketch import can_read
from ...utils.types import Tensor

_MOST_PENDING = 64  # The checksums stay on the device until there are more pairs than this.


class Edits:
    """Compares the gradients' checksums, because a write through .data or safe_set_full_grad leaves no other trace."""

    def __init__(self, adapter: OptimizerAdapter) -> None:
        self._adapter = adapter
        self._left: Checksums | None = Checksums()  # These are from when DeepSpeed last returned to the script.
        self._with_reduced = False
        self._pending: list[tuple[Checksums, Checksums, bool]] = []
        self._edited: set[Tensor] = set()

    def _checksums(self) -> Checksums:
        held = self._adapter.editable_gradients(self._with_reduced)
        return Checksums((each.param, each.values) for each in held if can_read(each.values))

    def script_takes_over(self, reduced: bool) -> None:
        self._with_reduced = reduced
        self._left = self._checksums()

    def script_hands_back(self, step_has_begun: bool) -> None:
        if self._left is not None:
            self._pending.append((self._left, self._checksums(), step_has_begun))
            self._left = None
        if len(self._pending) > _MOST_PENDING:
            self.edited()

    def edited(self) -> set[Tensor]:
        while self._pending:
            left, found, step_has_begun = self._pending.pop()
            before, after = left.numbers(), found.numbers()
            changed = (param for param in {*before, *after} if before.get(param, 0) != after.get(param, 0))
            # Clearing what an earlier step has left takes nothing from this one.
            self._edited.update(param for param in changed if step_has_begun or after.get(param))
        return self._edited
