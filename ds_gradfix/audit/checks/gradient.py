"""The gradient link: what the optimizer receives is the clipped mean of what autograd produced on all ranks."""

from __future__ import annotations

import math
from enum import Enum
from typing import Any

from ...compat import gradient_path, parallel
from ...compat.hooks.calls import InnerStep
from ...compat.optimizers.adapter import OptimizerAdapter, full_size
from ...fingerprint.layout import Exchange, joined
from ...fingerprint.sketch import WIDTH, Readings, can_read, fingerprint
from ...run_info import OptimizerKind, Symptom
from ...step import Step
from ...utils.lazy import torch
from ...utils.naming import grouped
from ..capture.window import Doubt, Window
from ..record import AuditReport, Discrepancy
from . import patterns
from .copies import own_copies
from .muon import judge_muon
from .tolerance import Tolerance, norm_tolerance, unit_roundoff

LINK = "gradient"


class Obstacle(Enum):
    """What rules out a verdict."""

    ONEBIT = "a 1-bit optimizer exchanges compressed momenta"
    QUANTISED = "the gradients are quantised"
    MUON = "DeepSpeed hands Muon an update in place of the gradient"
    COMPILED = "the backward is compiled with its reduction"
    SCALED_BY_KERNEL = "the optimizer's kernel unscales and clips by itself"
    REGROUPED = "the optimizer's parameters changed during the step"


class GradientLink:
    def __init__(self, window: Window, previous: Any) -> None:
        """`previous` is the expected table of the step before, if that was audited."""
        self.window, self.layout, self.adapter = window, window.layout, window.adapter
        self.expected: Any = None
        self._previous = previous
        self._received: list[tuple[Readings, float]] = []
        self._obstacles = _obstacles_of(self.adapter)

    def see_inner_step(self, call: InnerStep, frozen: set[Any]) -> None:
        adapter = self.adapter
        factor = call.gradient_factor
        if factor is None or getattr(adapter.inner, "grad_scale", None) is not None:
            self._obstacles.add(Obstacle.SCALED_BY_KERNEL)
        if set(adapter.parameters()) != {*self.layout.row_of, *self.layout.left_out}:
            self._obstacles.add(Obstacle.REGROUPED)
        if factor is not None and self._obstacles <= {Obstacle.MUON}:
            given = [
                each for each in adapter.received_gradients() if each.param not in frozen and can_read(each.values)
            ]
            self.window.dtypes.update(each.values.dtype for each in given)
            self._received.append((Readings((p, fingerprint(values, start)) for p, values, start in given), factor))

    def _own_received(self) -> Any:
        table = self.layout.zeros(WIDTH + 1)
        for readings, factor in self._received:
            table += self.layout.table(WIDTH + 1, readings) * self.layout.column([*[factor] * WIDTH, factor**2])
        return table

    def _agree(self, exchange: Exchange, step: Step) -> tuple[list[Doubt], list[Obstacle], bool, Tolerance]:
        """On what any rank has met."""
        window, engine = self.window, self.adapter.engine
        dtypes = {*window.dtypes, *gradient_path.dtypes(engine)}
        own = [
            window.backwards,
            round(math.log2(unit_roundoff(dtypes))),
            torch.float16 in dtypes,
            window.has_unknown_factor,
            *(each in window.doubts for each in Doubt),
            *(each in self._obstacles for each in Obstacle),
        ]
        backwards, exponent, fp16, unknown, *flags = exchange(parallel.max_over_replicas, own)
        scale = gradient_path.smallest_scale(self.adapter, step) if fp16 else math.inf
        return (
            [each for each, flag in zip(Doubt, flags) if flag],
            [each for each, flag in zip(Obstacle, flags[len(Doubt) :]) if flag],
            bool(unknown),
            Tolerance(2.0**exponent, backwards, self.layout.ranks, scale),
        )

    def judge(self, exchange: Exchange, step: Step, report: AuditReport) -> None:
        """Every rank makes the same collectives, whatever it finds."""
        window, layout, adapter = self.window, self.layout, self.adapter
        window.add_up(step.loss_scale)
        doubts, obstacles, unknown_factor, tolerance = self._agree(exchange, step)
        norm = step.norms()[0]
        clip = 1.0 if norm is None or step.norm_is_bad else step.clip_factor(norm)
        share = clip * gradient_path.share_of_a_rank(adapter.engine)
        produced = [window.total * share, window.norms * share, window.squares * share**2, window.peak * share**2]
        own = torch.cat([*produced, layout.marks(window.changed_by_script()), layout.marks(window.uneven)], 1)
        own = exchange(parallel.sum_over_tied, own, layout.row_of)
        own_received = self._own_received()
        copies = 1 if adapter.partitioned else layout.copies().unsqueeze(1)
        sums, received = joined(exchange, own, own_received / copies)
        expected, (norms, squares, peak, changed, uneven) = sums[:, :WIDTH], sums[:, WIDTH:].unbind(1)
        received, received_norms = received[:, :WIDTH], received[:, WIDTH].sqrt()

        # Where every rank steps the whole model, faults of single ranks can cancel in their mean.
        seen = received if adapter.partitioned else own_received[:, :WIDTH]
        distance = (seen - expected).norm(dim=1, keepdim=True).nan_to_num(math.inf, math.inf)
        distance = distance.where(layout.marks(layout.row_of) > 0, distance.new_zeros(()))
        distance = joined(exchange, distance, operation="MAX")[0].squeeze(1)

        whole = expected.norm(dim=1).maximum(received_norms.minimum(norms))
        size = whole.maximum(squares.sqrt()).maximum(peak.sqrt())
        relative = tolerance.relative((whole / norms).nan_to_num(0.0).clamp(max=1))
        underflow = clip * tolerance.absolute(layout.column(map(full_size, layout.params)))
        allowed = relative * size + underflow
        off = ~(distance <= allowed) | ~distance.isfinite() | (uneven > 0)
        excused = off & ((changed > 0) | bool(doubts))
        wrong = off & ~excused & (not obstacles)
        # Rounding is measured against the parts, and a fault against their sum, or else against what was received.
        against = expected.norm(dim=1).where(wrong, size)
        errors = distance / against.where(against > 0, received.norm(dim=1)).maximum(underflow / relative)
        errors = errors.where(distance > 0, errors.new_zeros(())).nan_to_num(math.inf, math.inf)

        self.expected = expected / clip
        comparison = patterns.Comparison(
            expected, received, received_norms, allowed, wrong, uneven > 0, self._previous, share, clip
        )
        explained = patterns.explain(exchange, window, comparison, tolerance.micro_batches, step)
        report.links.append(LINK)
        if obstacles == [Obstacle.MUON] and not doubts and not changed.any():
            report.faults += judge_muon(layout, self.expected.norm(dim=1), received_norms)
        if obstacles:
            report.not_judged[LINK] = obstacles[0].value
            return
        if parallel.uses_autotp(adapter.engine) and not (doubts or layout.left_out):
            report.copies = own_copies(layout, received, allowed.where(changed == 0, math.inf))
        if excused.any():
            reason = (doubts or [Doubt.EDITED])[0].value
            report.not_judged[LINK] = f"{reason}: {grouped(layout.named(excused))}"
        elif layout.left_out:
            report.not_judged[LINK] = (
                "some parameters are also spread over tensor-parallel ranks, or are experts under ZeRO-3"
            )
        else:
            counted = layout.column(parallel.counts_here(adapter.engine, param) for param in layout.params)
            report.norm_tolerance = norm_tolerance(adapter, tolerance.roundoff)
            report.received_squares = float((received_norms.square() * counted).sum())
            if unknown_factor:
                report.not_judged[LINK] = (
                    "the factor on the loss is unknown: it does not go through engine.backward(), "
                    "or the script's own code may have changed it"
                )
        if not excused.all():
            report.error = float(errors[~excused].max())
        if wrong.any():
            report.faults.append(self._fault(wrong, float(errors[wrong].max()), *explained))

    def _fault(self, wrong: Any, error: float, symptom: Symptom, explanation: str) -> Discrepancy:
        names = self.layout.named(wrong)
        extent = f"off by up to {patterns.percent(error)}" if math.isfinite(error) else "wrong"
        count = f"{len(names)} of {len(set(self.layout.names))} parameters"
        return Discrepancy(LINK, symptom, names, f"the gradient is {extent} in {count}: {grouped(names)}.", explanation)


def _obstacles_of(adapter: OptimizerAdapter) -> set[Obstacle]:
    met = {
        Obstacle.ONEBIT: adapter.kind.compresses,
        Obstacle.QUANTISED: gradient_path.is_quantised(adapter.engine),
        Obstacle.MUON: adapter.kind is OptimizerKind.MUON and adapter.partitioned and not adapter.muon_in_step,
        Obstacle.COMPILED: gradient_path.is_compiled(adapter.engine),
    }
    return {obstacle for obstacle, is_met in met.items() if is_met}
