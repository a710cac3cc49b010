"""Finds out from autograd which parameters a step has used, and how many steps of its own each can have taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence

from ...compat import gradient_path, parallel
from ...compat.optimizers.adapter import OptimizerAdapter
from ...fingerprint.layout import Exchange, all_reduce_tables
from ...run_info import Family
from ...utils.types import Tensor
from ..audited_step import AuditedStep
from ._sample import Sample


def find_usage(exchange: Exchange, audited: AuditedStep) -> tuple[set[Tensor], set[Tensor]]:
    """Returns the trainable parameters that no rank has used, and those for which that cannot be told."""
    window, layout, adapter = audited.window, audited.layout, audited.window.adapter
    engine = adapter.engine
    is_blind = (
        window.doubts or adapter.orthogonalises_early or adapter.kind.compresses or gradient_path.is_compiled(engine)
    )
    unclear = (
        layout.row_of if is_blind else {*window.changed_by_script(), *window.unreadable, *parallel.tied_weights(engine)}
    )
    own = layout.marks(window.reached), layout.marks(unclear), window.squares.ne(0).double()
    reached, doubted, nonzero = (each.flatten().tolist() for each in all_reduce_tables(exchange, *own))
    # Under ZeRO-3, an expert without tokens may have been run all the same, to keep the ranks together.
    zeros_count = adapter.family is not Family.ZERO3
    rows = layout.row_of.items()
    in_doubt = {param for param, row in rows if doubted[row] or (reached[row] and not (nonzero[row] or zeros_count))}
    return {param for param, row in rows if not reached[row]} - in_doubt - audited.frozen, in_doubt


class StepCounts:
    """Holds the count that the optimizer's state claims for a parameter to the audited steps that it took or missed.

    The steps in between may have gone either way.
    """

    def __init__(self, adapter: OptimizerAdapter) -> None:
        self._adapter = adapter
        self._seen: Counter[tuple[Tensor, bool]] = Counter()  # The flag says whether the step was missed.
        self._claimed: dict[Tensor, int] = {}
        self._recalls = 0
        self._uncounted: dict[Tensor, int] = {}  # The engine had taken so many more updates than the state counted.

    def forget_if_state_is_new(self) -> None:
        recalls, self._recalls = self._recalls, self._adapter.usage.recalls
        if recalls != self._recalls or not any(getattr(it, "state", None) for it in self._adapter.inner_optimizers):
            self._seen.clear()

    def begin_step(self) -> None:
        self.forget_if_state_is_new()
        self._claimed = dict(self._adapter.usage.missed)

    def missed_before(self, sample: Sample, idle: Sequence[bool], in_doubt: Container[Tensor]) -> list[int]:
        """Also takes note of this step."""
        missed, total = [], sample.steps_before
        uncounted = self._adapter.steps_taken - self._adapter.steps_skipped - total
        for param, is_idle in zip(sample.params, idle):
            if uncounted > self._uncounted.get(param, uncounted):  # The script has restarted this state.
                del self._seen[param, False], self._seen[param, True]
                self._claimed[param] = self._adapter.usage.missed[param] - is_idle
            self._uncounted[param] = uncounted
            most = max(total - self._seen[param, False], 0)
            missed.append(min(max(self._claimed.get(param, 0), self._seen[param, True]), most))
            if self._adapter.has_flat_masters and param not in in_doubt:
                self._seen[param, is_idle] += 1
        return missed
