"""Checks that the optimizer receives the clipped mean of the gradients that autograd produced on all ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ...compat import fp32_reduction, gradient_path, parallel
from ...compat.hooks import Hooks, points
from ...compat.hooks.calls import InnerStep, OutputGradient
from ...compat.optimizers.adapter import OptimizerAdapter, full_size
from ...fingerprint.compare import distances
from ...fingerprint.layout import Layout, all_reduce_tables, host_vector
from ...fingerprint.parameter_stats import Measure, ParameterStats
from ...fingerprint.sketch import can_read, fingerprint
from ...run_info import Symptom
from ...step import Step
from ...utils.lazy import torch
from ...utils.naming import grouped
from ...utils.types import Tensor
from ..audited_step import AuditedStep
from ..capture.window import Doubt, Window
from ..record import AuditReport, Discrepancy, percent
from . import _comparison
from ._comparison import Comparison, Sums
from ._patterns import Marks, Previous, explain
from ._tolerance import Tolerance, norm_tolerance, unit_roundoff
from ._whole_model import judge_copies, judge_norm, own_copies
from .base import Check
from .update import UpdateCheck

# Newton-Schulz takes the largest singular value to between 0.7 and 1.2, and no other beyond that.
_SMALLEST, _LARGEST = 0.5, 1.5
_ABOVE_EPSILON = 1e-4  # Muon does not normalise a gradient of about 1e-7.


class Obstacle(Enum):
    """A reason why the gradient cannot be judged at all."""

    ONEBIT = "a 1-bit optimizer exchanges compressed momentum"
    QUANTISED = "the gradients are quantised"
    MUON = "DeepSpeed hands Muon an update in place of the gradient"
    COMPILED = "the backward is compiled with its reduction"
    SCALED_BY_KERNEL = "the optimizer's kernel unscales and clips by itself"
    REGROUPED = "the optimizer's parameters changed during the step"


class _Conditions(NamedTuple):
    """What any replica has met in this step. It is the same on all of them."""

    doubts: list[Doubt]
    obstacles: list[Obstacle]
    has_unknown_factor: bool
    has_engine_backward: bool
    tolerance: Tolerance


class GradientCheck(Check):
    """The step's window supplies the expected gradient, and the user's optimizer shows the received one."""

    name, needs_reduction = "gradient", True
    _latest: Previous | None = None

    def reset(self) -> None:
        # The next step may find this step's gradient left over in its own.
        self._previous, self._latest = self._latest, None
        self._obstacles: set[Obstacle] = set()

    def before_unaudited_step(self) -> None:
        self._previous = None

    def outer_hooks(self, audited: AuditedStep | None) -> Hooks:
        if audited is None:
            return ()
        window, observing = audited.window, self.host.observing

        def around_output(call: OutputGradient, adapter: OptimizerAdapter) -> object:
            result = call.proceed()
            self.host.run_local(window.see_output, call.gradient, result)
            return result

        return [
            points.OUTPUT_GRADIENT.on(around_output),
            points.SET_GRADIENT.on(observing(window.see_set_gradient)),
            points.GET_GRADIENT.on(observing(window.see_read_gradient)),
            points.ZERO_GRAD.on(window.around_zero_grad),
            points.TORCH_ZERO_GRAD.on(window.around_zero_grad),
            points.ENGINE_STEP.on(observing(window.see_engine_step)),
        ]

    def prepare(self, audited: AuditedStep) -> None:
        adapter, width = self.adapter, audited.window.width
        self._received = ParameterStats(Measure(width + 1, functools.partial(fingerprint, width=width)))
        met = {
            Obstacle.ONEBIT: adapter.kind.compresses,
            Obstacle.QUANTISED: gradient_path.is_quantised(adapter.engine),
            Obstacle.MUON: adapter.orthogonalises_early,
            Obstacle.COMPILED: gradient_path.is_compiled(adapter.engine),
        }
        self._obstacles = {obstacle for obstacle, is_met in met.items() if is_met}

    def before_step(self, audited: AuditedStep) -> None:
        met = {
            Doubt.UNREDUCED: not self.adapter.engine.reduces_gradients,
            Doubt.WRAPPED: gradient_path.has_own_way_to_optimizer(self.adapter),
            Doubt.OWN_SCALE: gradient_path.scale_is_left_to_script(self.adapter),
            Doubt.OTHER_REDUCTION: gradient_path.has_other_reductions(self.adapter.engine),
        }
        audited.window.doubts.update(doubt for doubt, is_met in met.items() if is_met)

    def before_inner_step(self, audited: AuditedStep, call: InnerStep) -> None:
        adapter, factor = self.adapter, call.gradient_factor
        if factor is None or getattr(adapter.inner, "grad_scale", None) is not None:
            self._obstacles.add(Obstacle.SCALED_BY_KERNEL)
        if set(adapter.parameters()) != set(audited.names):
            self._obstacles.add(Obstacle.REGROUPED)
        if factor is not None and self._obstacles <= {Obstacle.MUON}:
            readable = (each for each in adapter.received_gradients() if can_read(each.values))
            given = [each for each in readable if each.param not in audited.frozen]
            audited.window.dtypes.update(each.values.dtype for each in given)
            self._received.take("gradient", given, factor)

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        window, layout = audited.window, audited.layout
        if self.adapter.has_own_clipping:
            window.doubts.add(Doubt.OWN_CLIPPING)
        if step.was_cleaned:
            window.doubts.add(Doubt.EDITED)
        window.add_up(step.loss_scale)
        conditions = self._agree(window, step)
        found, marks = self._compare(window, step, conditions)
        symptom, explanation, wrong = explain(self.host.exchange, window, found, marks, self._previous, step)
        self._latest = Previous(found.sums.expected / found.clip, window.total, window.micro_batches or [])

        report.checks.append(self.name)
        report.has_doubts = bool(conditions.doubts or conditions.has_unknown_factor or marks.changed.any())
        if conditions.obstacles == [Obstacle.MUON] and not conditions.doubts and not marks.changed.any():
            report.faults += _judge_muon(layout, self._latest.expected.norm(dim=1), found.sums.received_norms)
        if conditions.obstacles:
            report.not_judged[self.name] = conditions.obstacles[0].value
            return
        errors = found.errors(wrong)
        self._report_coverage(layout, found, marks, conditions, report)
        if (judged := wrong | ~marks.excused).any():
            report.error = float(errors[judged].max())
        if wrong.any():
            has_pattern = symptom is not Symptom.OTHER
            if window.has_zero_grad and symptom in (Symptom.MICRO_BATCHES, Symptom.OTHER):
                symptom = Symptom.CLEARING
            is_sure = has_pattern or not gradient_path.leaves_gradients_open(self.adapter)
            size, names = found.size_of_fault(wrong) if is_sure else 0.0, layout.names_where(wrong)
            headline = f"the gradient is {_extent(layout, errors, wrong)}."
            report.faults.append(Discrepancy(self.name, symptom, names, headline, explanation, size, has_pattern))
        elif (rounded := found.rounded & marks.trusted).any():
            symptom, advice = self._advise_on_rounding(found.tolerance)
            headline = f"rounding has put the gradient {_extent(layout, errors, rounded)}."
            report.faults.append(Discrepancy(self.name, symptom, layout.names_where(rounded), headline, advice))

    def _advise_on_rounding(self, tolerance: Tolerance) -> tuple[Symptom, str]:
        if not tolerance.reduction_may_lose(_comparison.MOST_ROUNDING / 2):
            if tolerance.repeats > tolerance.micro_batches:
                return (
                    Symptom.ROUNDED_SUM,
                    f"Autograd adds {tolerance.repeats:,} parts to one gradient in half precision.",
                )
            cause = f"{tolerance.micro_batches:,} micro-batches are added up in half precision."
            return (
                Symptom.ROUNDED_SUM,
                f'{cause} Under ZeRO without offload, set data_types.grad_accum_dtype to "fp32".',
            )
        cause = f"The gradients of {tolerance.ranks:,} ranks are added up in half precision."
        if reason := fp32_reduction.why_not(self.adapter.engine, self.host.settings):
            advice = f'The plugin leaves that, since {reason}. Set communication_data_type to "fp32".'
        else:
            advice = f"From the next step on, they are added up in fp32. Set disable={fp32_reduction.NAME} to keep it."
        return Symptom.ROUNDED_REDUCTION, f"{cause} {advice}"

    def _agree(self, window: Window, step: Step) -> _Conditions:
        adapter = self.adapter
        dtypes = {*window.dtypes, *gradient_path.dtypes(adapter.engine)}
        own = [
            window.backwards,
            window.repeats,
            round(math.log2(unit_roundoff(dtypes))),
            torch.float16 in dtypes,
            window.has_unknown_factor,
            window.has_engine_backward,
            *(each in window.doubts for each in Doubt),
            *(each in self._obstacles for each in Obstacle),
        ]
        agreed = self.host.exchange(parallel.max_over_replicas, own)
        backwards, repeats, exponent, fp16, unknown, by_engine, *flags = agreed
        scale = gradient_path.smallest_scale(adapter, step) if fp16 else math.inf
        are_fp32 = gradient_path.accumulates_in_fp32(adapter), gradient_path.reduces_in_fp32(adapter)
        accumulation, reduction = (unit_roundoff(()) if is_fp32 else 2.0**exponent for is_fp32 in are_fp32)
        return _Conditions(
            [each for each, flag in zip(Doubt, flags) if flag],
            [each for each, flag in zip(Obstacle, flags[len(Doubt) :]) if flag],
            bool(unknown),
            bool(by_engine),
            Tolerance(2.0**exponent, accumulation, reduction, backwards, window.layout.ranks, scale, repeats),
        )

    def _compare(self, window: Window, step: Step, conditions: _Conditions) -> tuple[Comparison, Marks]:
        adapter, layout, exchange, width = self.adapter, window.layout, self.host.exchange, window.width
        norm = step.norms()[0]
        clip = 1.0 if norm is None or step.norm_is_bad else step.clip_factor(norm)
        share = clip * gradient_path.share_of_a_rank(adapter.engine)
        produced = [window.total * share, window.norms * share, window.squares * share**2, window.peak * share**2]
        own = torch.cat(
            [*produced, *map(layout.marks, (window.changed_by_script(), window.unreadable, window.uneven))], 1
        )
        own = exchange(parallel.sum_over_tied, own, layout.row_of)
        own_received = layout.table(width + 1, self._received.readings("gradient"))
        table, received = all_reduce_tables(
            exchange, own, own_received / (1 if adapter.partitioned else layout.copies())
        )
        expected, (norms, squares, peak, *flags) = table[:, :width], table[:, width:].unbind(1)
        received, received_norms = received[:, :width], received[:, width].sqrt()

        # Where every rank steps the whole model, faults of single ranks can cancel in their mean.
        seen = received if adapter.partitioned else own_received[:, :width]
        distance = distances(seen, expected).unsqueeze(1).nan_to_num(math.inf, math.inf)
        distance = distance.where(layout.marks(layout.row_of) > 0, distance.new_zeros(()))
        distance = all_reduce_tables(exchange, distance, operation="MAX")[0].squeeze(1)

        elements = host_vector(map(full_size, layout.params))
        sums = Sums(expected, norms, squares, peak, received, received_norms, distance, elements)
        found, (changed, unreadable, uneven) = Comparison(sums, conditions.tolerance, clip), (it > 0 for it in flags)
        # A script may mean a bare backward not to count, but then it would have another one.
        is_lost = conditions.doubts == [Doubt.BARE] and not (conditions.has_engine_backward or received_norms.any())
        trusted = ~(changed | unreadable) & ((is_lost or not conditions.doubts) and not conditions.obstacles)
        off = found.off | uneven
        return found, Marks(trusted, off & trusted, (off | found.rounded) & ~trusted, changed, unreadable, uneven)

    def _report_coverage(
        self, layout: Layout, found: Comparison, marks: Marks, conditions: _Conditions, report: AuditReport
    ) -> None:
        """Say what was left out, and add what `judge_whole_model` needs."""
        engine, sums, reason = self.adapter.engine, found.sums, ""
        if parallel.uses_autotp(engine) and not (conditions.doubts or layout.left_out):
            allowed = found.allowed.masked_fill(~marks.trusted, math.inf)
            report.copies = own_copies(layout, sums.received, sums.received_norms, allowed)
        is_whole = not (marks.unreadable.any() or layout.left_out)
        # The norm must fit what the optimizer receives, also if the script has set that gradient.
        if is_whole and not (marks.excused.any() and conditions.doubts):
            counted = host_vector(parallel.counts_here(engine, param) for param in layout.params)
            report.norm_tolerance = norm_tolerance(self.adapter, conditions.tolerance.storage)
            if Doubt.OWN_CLIPPING not in conditions.doubts:  # The script may clip by another norm.
                report.received_squares = float((sums.received_norms.square() * counted).sum())
        if marks.unreadable.any():
            reason = (
                f"some gradients are of a type that cannot be read: {grouped(layout.names_where(marks.unreadable))}"
            )
        elif marks.excused.any():
            reason = f"{(conditions.doubts or [Doubt.EDITED])[0].value}: {grouped(layout.names_where(marks.excused))}"
        elif layout.left_out:
            reason = "some parameters are also spread over tensor-parallel ranks, or are experts under ZeRO-3"
        elif conditions.has_unknown_factor:
            reason = (
                "the factor on the loss is unknown: it does not go through engine.backward(), "
                "or the script's own code may have changed it"
            )
        elif names := layout.names_where(found.too_coarse):
            reason = f"underflow would hide a fault in gradients as small as these: {grouped(names)}"
        if reason:
            report.not_judged[self.name] = reason

    def judge_whole_model(self, step: Step, reports: Sequence[AuditReport]) -> list[Discrepancy]:
        return judge_copies(reports) or judge_norm(step, reports, is_published=not self.host.settings.observe)


def _extent(layout: Layout, errors: Tensor, rows: Tensor) -> str:
    names, error = layout.names_where(rows), float(errors[rows].max())
    how = f"off by up to {percent(error)}" if math.isfinite(error) else "wrong"
    return f"{how} in {len(names)} of {len(set(layout.names))} parameters: {grouped(names)}"


def _judge_muon(layout: Layout, gradient_norms: Tensor, received_norms: Tensor) -> list[Discrepancy]:
    """Bound the size of the orthogonalised matrix that ZeRO hands to Muon, which is not linear in the gradient."""
    sizes = {}
    for param, name, gradient, size in zip(
        layout.params, layout.names, gradient_norms.tolist(), received_norms.tolist()
    ):
        shape = gradient_path.shape_orthogonalised(param)
        if len(shape) == 2 and gradient > _ABOVE_EPSILON and not _SMALLEST <= size <= _LARGEST * math.sqrt(max(shape)):
            sizes[name] = size
    if not sizes:
        return []
    name, size = next(iter(sizes.items()))
    headline = f"Muon's update is too {'small' if size < _SMALLEST else 'large'} to be orthogonal in {grouped(sizes)}."
    explanation = f"That of {name} has a norm of {size:.3g}. It was scaled or clipped after it was orthogonalised."
    return [Discrepancy(UpdateCheck.name, Symptom.MUON_SIZE, list(sizes), headline, explanation)]
