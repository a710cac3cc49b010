"""One audited step, from the end of the step before it to the verdicts of its links."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..compat import gradient_path
from ..compat.hooks.calls import InnerStep
from ..compat.optimizers.adapter import OptimizerAdapter
from ..fingerprint.layout import Exchange, Layout
from ..step import Step
from .capture.window import Doubt, Window
from .checks.gradient import GradientLink
from .checks.learning_rate import judge_rate
from .checks.replicas import Replicas
from .checks.update import UpdateLink
from .checks.weights import WeightsLink
from .record import AuditReport


class AuditedStep:
    def __init__(
        self,
        adapter: OptimizerAdapter,
        names: Mapping[Any, str],
        run_local: Callable[..., Any],
        previous: Any = None,
        first: bool = False,
        stale: Collection[Any] = (),
    ) -> None:
        self.adapter = adapter
        self._names = _in_order_of_model(adapter.parameters(), names)
        self.layout = Layout(adapter.engine, self._names)
        self.weights = WeightsLink(adapter, self.layout, stale)
        self.update = UpdateLink(adapter, self.layout)
        self.window = Window(adapter, self.layout, run_local, first)
        self.gradient = GradientLink(self.window, previous)
        self.has_begun = False
        self._frozen: set[Any] = set()
        self._report = AuditReport()

    def begin(self) -> None:
        """The backwards are over, and DeepSpeed has not yet touched anything."""
        window, engine = self.window, self.adapter.engine
        self.has_begun = True
        window.end()
        met = {
            Doubt.UNREDUCED: not engine.reduces_gradients,
            Doubt.WRAPPED: gradient_path.has_own_way_to_optimizer(self.adapter),
            Doubt.OWN_SCALE: gradient_path.scale_is_left_to_script(self.adapter),
            Doubt.OTHER_REDUCTION: gradient_path.has_other_reductions(engine),
        }
        window.doubts.update(doubt for doubt, is_met in met.items() if is_met)
        if Doubt.INTERRUPTED not in window.doubts:
            still = (param for param in self._names if not param.requires_grad and param not in window.trainable)
            # Without ZeRO, a script may give a frozen parameter a gradient by hand.
            self._frozen = {param for param in still if self.adapter.partitioned or param.grad is None}
        self.update.see_step_begin()
        judge_rate(self.adapter, lambda: self._names, self._report)

    def before_inner_step(self, call: InnerStep) -> None:
        self.gradient.see_inner_step(call, self._frozen)
        self.update.before_inner_step(call)

    def judge(self, exchange: Exchange, step: Step, replicas: Replicas) -> AuditReport:
        report = AuditReport()
        if self.adapter.has_own_clipping:
            self.window.doubts.add(Doubt.OWN_CLIPPING)
        if step.was_cleaned:
            self.window.doubts.add(Doubt.EDITED)
        self.layout.check_alike(exchange)
        self.gradient.judge(exchange, step, report)
        self.update.judge(exchange, step, report, self._frozen)
        self.weights.judge(exchange, report)
        report.links += self._report.links
        report.faults += self._report.faults
        report.not_judged.update(self._report.not_judged)
        replicas.judge(exchange, self.layout, report)
        return report


def _in_order_of_model(params: Sequence[Any], names: Mapping[Any, str]) -> dict[Any, str]:
    """The optimizer's own order may differ between ranks, as when its groups are made from sets."""
    given = {param: f"parameter {index} of the optimizer" for index, param in enumerate(params)}
    known = {param: name for param, name in names.items() if param in given}
    return {**known, **{param: name for param, name in given.items() if param not in known}}
