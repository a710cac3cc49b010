"""The update link: a sample of each master moves as torch.optim would move it, and a frozen one stands still."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...compat.hooks.calls import InnerStep
from ...compat.optimizers import hyperparameters
from ...compat.optimizers.adapter import MasterSlice, OptimizerAdapter
from ...compat.optimizers.hyperparameters import Hyperparameters
from ...fingerprint.layout import Exchange, Layout, joined
from ...fingerprint.sketch import can_read
from ...run_info import Symptom
from ...step import Step
from ...utils.introspection import has_librarys_step, learning_rate_of
from ...utils.lazy import torch
from ...utils.naming import grouped
from ..record import AuditReport, Discrepancy
from .patterns import percent
from .sample import LEAP, SAMPLE, Sample, compare

LINK = "update"
_QUIET_STEPS = 10  # some optimizers only gather statistics at first
_COLUMNS = (
    *("off", "error", "wanted", "moved", "product", "moments_off", "frozen_moved"),
    *("unknown", "due", "leapt", "for_muon", "as_sgd"),
)


class UpdateLink:
    def __init__(self, adapter: OptimizerAdapter, layout: Layout) -> None:
        self.adapter, self.layout = adapter, layout
        self._recipes: list[Hyperparameters | None] = []
        self._samples: list[Sample] = []
        self._stepping: list[Sample] = []
        self._passed_over: list[Any] = []
        self._was_stepped = False

    def see_step_begin(self) -> None:
        """The settings as the script has left them."""
        inner = self.adapter.inner
        self._recipes = [hyperparameters.hyperparameters_of(inner, group) for group in inner.param_groups]

    def before_inner_step(self, call: InnerStep) -> None:
        pieces: dict[Any, list[MasterSlice]] = defaultdict(list)
        for piece in self.adapter.master_slices:
            if piece.length:
                pieces[piece.master].append(piece)
        for inner, group, master in self.adapter.stepped_masters():
            if master not in pieces or master.grad is None:
                continue
            if can_read(master) and can_read(master.grad) and not master.grad.is_sparse:
                self._stepping.append(self._sample(inner, group, pieces[master], call.gradient_factor))
            else:
                self._passed_over += [piece.param for piece in pieces[master]]

    def _sample(self, inner: Any, group: dict[str, Any], pieces: list[MasterSlice], factor: float | None) -> Sample:
        master, column = pieces[0].master, self.layout.column
        spread = column(piece.length - 1 for piece in pieces).outer(column(range(SAMPLE)) / (SAMPLE - 1))
        places = (column(piece.start for piece in pieces).unsqueeze(1) + spread).to(master.device, torch.int64)
        index = self.adapter.group_given_by_script(pieces[0].param, len(self._recipes))
        settings = hyperparameters.hyperparameters_of(inner, group) if index is None else self._recipes[index]
        if factor is None or not hyperparameters.is_predictable(inner, master):
            settings = None
        sample = Sample(
            [piece.param for piece in pieces],
            master,
            inner.state if settings else {},
            places,
            settings,
            learning_rate_of(group),
            float(group.get("weight_decay") or 0) if group.get("use_muon") else 0.0,
            hyperparameters.steps_counted(inner, group, master) if settings else 0,
            master.grad.detach().take(places).float() * (factor or 1),
            {},
            {},
        )
        sample.before = sample.take()
        return sample

    def after_inner_step(self) -> None:
        self._was_stepped = True
        for sample in self._stepping:
            sample.after = sample.take()
        self._samples, self._stepping = [*self._samples, *self._stepping], []

    def judge(self, exchange: Exchange, step: Step, report: AuditReport, frozen: set[Any]) -> None:
        layout = self.layout
        table = layout.zeros(len(_COLUMNS))
        for sample in self._samples:
            still = torch.tensor([param in frozen for param in sample.params], device="cpu")
            found = compare(sample, still)
            layout.add(table, sample.params, torch.stack([found.get(key, 0 * still).double() for key in _COLUMNS], 1))
        table[:, _COLUMNS.index("unknown")] += layout.marks(self._passed_over).squeeze(1)
        sums = dict(zip(_COLUMNS, joined(exchange, table)[0].unbind(1)))

        report.links.append(LINK)
        if names := layout.named(sums["frozen_moved"] > 0):
            report.faults.append(
                Discrepancy(LINK, Symptom.FROZEN, names, f"frozen parameters moved: {grouped(names)}.")
            )
        if (off := sums["off"] > 0).any():
            report.faults.append(self._wrong_update(layout.named(off), {key: each[off] for key, each in sums.items()}))
        elif names := layout.named(sums["moments_off"] > 0):
            headline = f"the optimizer's moments are not those that torch.optim would keep for {grouped(names)}."
            report.faults.append(Discrepancy(LINK, Symptom.UPDATE, names, headline))
        report.faults += self._faults_without_recipe(sums, step)
        if sums["unknown"].any():
            name = type(self.adapter.inner).__name__
            report.not_judged[LINK] = (
                f"the step of this {name} cannot be predicted, so only gross faults are looked for"
            )
        elif not (sums["wanted"].any() or self._samples):
            report.not_judged[LINK] = "the optimizer was given no gradient"

    def _faults_without_recipe(self, sums: dict[str, Any], step: Step) -> Iterator[Discrepancy]:
        adapter, named = self.adapter, self.layout.named
        is_due = has_librarys_step(adapter.inner) and step.number > _QUIET_STEPS
        if (names := named(sums["due"] > 0)) and not sums["moved"].any() and is_due:
            headline = f"no weight moved, although these have a gradient and a rate: {grouped(names)}."
            yield Discrepancy(LINK, Symptom.UPDATE, names, headline)
        if adapter.kind.compresses and not self._was_stepped:  # for any other, the gradient link says so
            headline = "the step counts as applied, but the optimizer was never called."
            yield Discrepancy(LINK, Symptom.MISSING, named(self.layout.marks(self.layout.row_of).squeeze(1)), headline)
        if (names := named(sums["leapt"] > 0)) and adapter.kind.compresses:
            headline = f"weights moved by more than their own size and {LEAP} times the rate in {grouped(names)}."
            explanation = "Compressed momentum was divided by a frozen variance that is near 0."
            yield Discrepancy(LINK, Symptom.LEAP, names, headline, explanation)
        # Under ZeRO, what the optimizer is handed may be orthogonalised already.
        if (names := named(sums["as_sgd"] > 0)) and sums["as_sgd"].equal(sums["for_muon"]) and not adapter.partitioned:
            headline = f"Muon's matrices moved as under plain SGD: {grouped(names)}."
            yield Discrepancy(LINK, Symptom.MUON_SIZE, names, headline, "Nothing has orthogonalised their update.")

    def _wrong_update(self, names: list[str], sums: dict[str, Any]) -> Discrepancy:
        error, wanted, moved, product = (float(sums[key].sum()) for key in ("error", "wanted", "moved", "product"))
        if not moved:
            explanation = "They did not move, although they have a gradient and a rate."
        elif not wanted:
            explanation = "They moved, although their rate or gradient is 0."
        elif product**2 > 0.999 * wanted * moved:
            explanation = f"They moved {product / wanted:.3g} times as far as they should, as with another rate."
        else:
            explanation = "The optimizer's kernel or its settings are not those of the parameters' group."
        extent = f" by {percent((error / wanted) ** 0.5)}" if wanted and error == error else ""
        headline = f"the update differs from that of torch.optim{extent} in {grouped(names)}."
        return Discrepancy(LINK, Symptom.UPDATE, names, headline, explanation)
