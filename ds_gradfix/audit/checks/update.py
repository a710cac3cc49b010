"""Checks that a sample of each master weight moves as torch.optim would move it: without a gradient, not at all."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...compat.hooks.calls import InnerStep
from ...compat.optimizers import hyperparameters
from ...compat.optimizers.adapter import MasterSlice
from ...compat.optimizers.hyperparameters import Hyperparameters
from ...fingerprint.layout import Layout, all_reduce_tables, host_vector
from ...fingerprint.sketch import can_read, plain
from ...run_info import Symptom
from ...step import Step
from ...utils.introspection import has_builtin_step, learning_rate_of
from ...utils.lazy import torch
from ...utils.naming import grouped
from ...utils.types import Optimizer, Tensor
from ..audited_step import AuditedStep
from ..record import AuditRecord, AuditReport, Discrepancy, percent
from ._sample import LEAP, SAMPLE, Evidence, Sample, examine
from ._usage import StepCounts, find_usage
from .base import Check

_QUIET_STEPS = 10  # Some optimizers only gather statistics at first.


class UpdateCheck(Check):
    """It predicts the steps of SGD and Adam. Under any other optimizer, it looks only for gross faults."""

    name, needs_reduction = "update", True

    def reset(self) -> None:
        self._by_group: list[Hyperparameters | None] = []
        self._samples: list[Sample] = []
        self._unreadable: list[Tensor] = []
        self._was_stepped = False

    def start(self, report: AuditReport) -> None:
        self._counts = StepCounts(self.adapter)
        if hyperparameters.was_stepped_by_build(self.adapter):
            headline = "deepspeed.initialize() has taken an optimizer step."
            explanation = "It has decayed the weights, or put the optimizer's count of steps one ahead."
            report.faults.append(Discrepancy(self.name, Symptom.EARLY_STEP, [], headline, explanation))

    def after_load(self, audited: AuditedStep | None, record: AuditRecord | None) -> None:
        self._counts = StepCounts(self.adapter)

    def before_unaudited_step(self) -> None:
        self._counts.forget_if_state_is_new()

    def before_step(self, audited: AuditedStep) -> None:
        """Note the hyperparameters as the script has left them."""
        self._counts.begin_step()
        inner = self.adapter.inner
        self._by_group = [hyperparameters.hyperparameters_of(inner, group) for group in inner.param_groups]

    def before_inner_step(self, audited: AuditedStep, call: InnerStep) -> None:
        pieces: dict[Tensor, list[MasterSlice]] = defaultdict(list)
        for piece in self.adapter.master_slices:
            if piece.length:
                pieces[piece.master].append(piece)
        for inner, group, master in self.adapter.stepped_masters():
            if master not in pieces or (gradient := master.grad) is None:
                continue
            if can_read(plain(master)) and can_read(gradient) and not gradient.is_sparse:
                self._samples.append(self._sample(inner, group, pieces[master], gradient, call.gradient_factor))
            else:
                self._unreadable += [piece.param for piece in pieces[master]]

    def _sample(
        self, inner: Optimizer, group: dict[str, Any], pieces: list[MasterSlice], gradient: Tensor, factor: float | None
    ) -> Sample:
        master = pieces[0].master
        spread = host_vector(piece.length - 1 for piece in pieces).outer(host_vector(range(SAMPLE)) / (SAMPLE - 1))
        indices = (host_vector(piece.start for piece in pieces).unsqueeze(1) + spread).to(master.device, torch.int64)
        index = self.adapter.group_given_by_script(pieces[0].param, len(self._by_group))
        settings = hyperparameters.hyperparameters_of(inner, group) if index is None else self._by_group[index]
        if factor is None or not hyperparameters.is_predictable(inner, master):
            settings = None
        sample = Sample(
            params=[piece.param for piece in pieces],
            master=master,
            optimizer_state=inner.state if settings else {},
            indices=indices,
            hyperparameters=settings,
            learning_rate=learning_rate_of(group),
            muon_decay=float(group.get("weight_decay") or 0) if group.get("use_muon") else 0.0,
            steps_before=hyperparameters.steps_counted(inner, group, master) if settings else 0,
            gradient=gradient.detach().take(indices).float() * (factor or 1),
        )
        sample.before = sample.take()
        return sample

    def after_inner_step(self) -> None:
        self._was_stepped = True
        for sample in self._samples:
            sample.after = sample.after or sample.take()

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        layout, parts = audited.layout, []
        unused, in_doubt = find_usage(self.host.exchange, audited)
        for sample in (each for each in self._samples if each.after):
            pairs = zip(sample.params, sample.stood_still().tolist())
            idle = [it in audited.frozen or it in unused or (still and it in in_doubt) for it, still in pairs]
            missed = self._counts.missed_before(sample, idle, in_doubt - audited.frozen)
            evidence = examine(sample, torch.tensor(idle, device="cpu"), host_vector(missed))
            parts.append((sample.params, torch.stack([each.double() for each in evidence], 1)))
        own = layout.table(len(Evidence._fields), parts), layout.marks(self._unreadable)
        table, unreadable = all_reduce_tables(self.host.exchange, *own)
        found = Evidence(*table.unbind(1))

        report.checks.append(self.name)
        report.faults += [
            *self._faults(layout, found, layout.marks(unused).squeeze(1)),
            *self._gross_faults(layout, found, step),
        ]
        if found.unpredictable.any() or unreadable.any():
            kind = type(self.adapter.inner).__name__
            report.not_judged[self.name] = (
                f"the step of this {kind} cannot be predicted, so only gross faults would show"
            )
        elif not (found.squared_prediction.any() or parts):
            report.not_judged[self.name] = "the optimizer was given no gradient"

    def _faults(self, layout: Layout, found: Evidence, unused: Tensor) -> Iterator[Discrepancy]:
        if names := layout.names_where(found.frozen_moved * (1 - unused)):
            headline = f"frozen parameters moved: {grouped(names)}."
            yield Discrepancy(self.name, Symptom.FROZEN, names, headline, size=math.inf)
        if names := layout.names_where(found.frozen_moved * unused):
            headline = f"parameters that no rank has used moved: {grouped(names)}."
            yield Discrepancy(self.name, Symptom.UNUSED, names, headline)
        if names := layout.names_where(found.weight_wrong):
            yield self._wrong_update(names, found)
        elif names := layout.names_where(found.state_wrong):
            headline = f"the optimizer state is not what torch.optim would keep for {grouped(names)}."
            yield Discrepancy(self.name, Symptom.UPDATE, names, headline)

    def _wrong_update(self, names: list[str], found: Evidence) -> Discrepancy:
        sums = found.squared_error, found.squared_prediction, found.squared_move, found.move_dot_prediction
        error, wanted, moved, product = (float(each[found.weight_wrong > 0].sum()) for each in sums)
        if not moved:
            explanation = "They did not move, although they have a gradient and a learning rate."
        elif not wanted:
            explanation = "They moved, although their learning rate or gradient is 0."
        elif product**2 > 0.999 * wanted * moved:
            explanation = (
                f"They moved {product / wanted:.3g} times as far as they should, as with another learning rate."
            )
        else:
            explanation = "The optimizer's kernel or its settings are not those of the parameters' group."
        size = math.sqrt(error / wanted) if wanted and not math.isnan(error) else math.inf
        extent = f" by {percent(size)}" if size < math.inf else ""
        headline = f"the update differs from that of torch.optim{extent} in {grouped(names)}."
        return Discrepancy(self.name, Symptom.UPDATE, names, headline, explanation, size)

    def _gross_faults(self, layout: Layout, found: Evidence, step: Step) -> Iterator[Discrepancy]:
        adapter = self.adapter
        must_move = has_builtin_step(adapter.inner) and step.number > _QUIET_STEPS
        if (names := layout.names_where(found.should_move)) and not found.squared_move.any() and must_move:
            headline = f"no weight moved, although these have a gradient and a learning rate: {grouped(names)}."
            yield Discrepancy(self.name, Symptom.UPDATE, names, headline)
        if adapter.kind.compresses and not self._was_stepped:  # For other optimizers, the gradient check says so.
            headline = "the step counts as applied, but the optimizer was never called."
            yield Discrepancy(self.name, Symptom.MISSING, layout.names_where(layout.marks(layout.row_of)), headline)
        if (names := layout.names_where(found.leapt)) and adapter.kind.compresses:
            headline = (
                f"weights moved by more than their own size and {LEAP} times the learning rate in {grouped(names)}."
            )
            explanation = "Compressed momentum was divided by a frozen variance that is near 0."
            yield Discrepancy(self.name, Symptom.LEAP, names, headline, explanation)
        # Under ZeRO, what the optimizer is handed may be orthogonalised already.
        all_as_sgd = found.moved_as_sgd.equal(found.muon_matrix) and not adapter.partitioned
        if (names := layout.names_where(found.moved_as_sgd)) and all_as_sgd:
            headline = f"Muon's matrices moved as under plain SGD: {grouped(names)}."
            yield Discrepancy(self.name, Symptom.MUON_SIZE, names, headline, "Nothing has orthogonalised their update.")
