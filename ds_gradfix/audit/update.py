"""The update link: a sample of each master moves as torch.optim would move it, and a frozen one stands still."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ..compat import recipes
from ..compat.adapter import MasterSlice, OptimizerAdapter
from ..compat.calls import InnerStep
from ..compat.inner import is_per_element
from ..compat.lazy import torch
from ..compat.recipes import Recipe
from ..diagnose.naming import grouped
from ..facts import Symptom
from ..step import Step
from .fingerprints import can_read
from .layout import Exchange, Layout, joined
from .patterns import percent
from .prediction import MOMENTS, WEIGHT, predict
from .record import Fault, Report

LINK = "update"
SAMPLE = 32  # elements of each rank's part of each parameter, from its first to its last
_TOLERANCE = 0.01  # kernels take 1 - beta**step in fp32
_FP32_ROUNDING = 2.0**-22  # of the values themselves
_QUIET_STEPS = 10  # some optimizers only gather statistics at first
_COLUMNS = ("off", "error", "wanted", "moved", "product", "moments_off", "frozen_moved", "due", "unknown")


@dataclass
class _Sample:
    params: list[Any]
    master: Any
    state: Any  # the optimizer's, of all its masters
    places: Any
    recipe: Recipe | None
    rate: float
    count: int  # of the steps taken before
    gradient: Any
    before: dict[str, Any]
    after: dict[str, Any]

    def take(self) -> dict[str, Any]:
        own = self.state.get(self.master) or {} if self.recipe else {}
        tensors = {WEIGHT: self.master, **{key: own.get(key) for key in MOMENTS}}
        return {k: each.detach().take(self.places) for k, each in tensors.items() if is_per_element(each, self.master)}


class UpdateLink:
    def __init__(self, adapter: OptimizerAdapter, layout: Layout) -> None:
        self.adapter, self.layout = adapter, layout
        self._recipes: list[Recipe | None] = []
        self._samples: list[_Sample] = []
        self._stepping: list[_Sample] = []
        self._passed_over: list[Any] = []

    def see_step_begin(self) -> None:
        """The settings as the script has left them."""
        inner = self.adapter.inner
        self._recipes = [recipes.recipe_of(inner, group) for group in inner.param_groups]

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

    def _sample(self, inner: Any, group: dict[str, Any], pieces: list[MasterSlice], factor: float | None) -> _Sample:
        master, column = pieces[0].master, self.layout.column
        spread = column(piece.length - 1 for piece in pieces).outer(column(range(SAMPLE)) / (SAMPLE - 1))
        places = (column(piece.start for piece in pieces).unsqueeze(1) + spread).to(master.device, torch.int64)
        index = self.adapter.group_given_by_script(pieces[0].param, len(self._recipes))
        recipe = recipes.recipe_of(inner, group) if index is None else self._recipes[index]
        if factor is None or not recipes.is_predictable(inner, master):
            recipe = None
        sample = _Sample(
            [piece.param for piece in pieces],
            master,
            inner.state if recipe else {},
            places,
            recipe,
            float(group.get("lr") or 0),
            recipes.steps_counted(inner, group, master) if recipe else 0,
            master.grad.detach().take(places).float() * (factor or 1),
            {},
            {},
        )
        sample.before = sample.take()
        return sample

    def after_inner_step(self) -> None:
        for sample in self._stepping:
            sample.after = sample.take()
        self._samples, self._stepping = [*self._samples, *self._stepping], []

    def judge(self, exchange: Exchange, step: Step, report: Report, frozen: set[Any]) -> None:
        layout = self.layout
        table = layout.zeros(len(_COLUMNS))
        for sample in self._samples:
            still = torch.tensor([param in frozen for param in sample.params], device="cpu")
            found = _compare(sample, still)
            layout.add(table, sample.params, torch.stack([found.get(key, 0 * still).double() for key in _COLUMNS], 1))
        table[:, _COLUMNS.index("unknown")] += layout.marks(self._passed_over).squeeze(1)
        sums = dict(zip(_COLUMNS, joined(exchange, table)[0].unbind(1)))

        report.links.append(LINK)
        if names := layout.named(sums["frozen_moved"] > 0):
            report.faults.append(Fault(LINK, Symptom.FROZEN, names, f"frozen parameters moved: {grouped(names)}."))
        if (off := sums["off"] > 0).any():
            report.faults.append(self._wrong_update(layout.named(off), {key: each[off] for key, each in sums.items()}))
        elif names := layout.named(sums["moments_off"] > 0):
            headline = f"the optimizer's moments are not those that torch.optim would keep for {grouped(names)}."
            report.faults.append(Fault(LINK, Symptom.UPDATE, names, headline))
        due = sums["due"] > 0
        if due.any() and not sums["moved"].any() and step.number > _QUIET_STEPS:
            names = layout.named(due)
            headline = f"no weight moved, although these have a gradient and a rate: {grouped(names)}."
            report.faults.append(Fault(LINK, Symptom.UPDATE, names, headline))
        if sums["unknown"].any():
            name = type(self.adapter.inner).__name__
            report.not_judged[LINK] = f"the step of this {name} cannot be predicted, so only movement is looked for"
        elif not (sums["wanted"].any() or self._samples):
            report.not_judged[LINK] = "the optimizer was given no gradient"

    def _wrong_update(self, names: list[str], sums: dict[str, Any]) -> Fault:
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
        return Fault(LINK, Symptom.UPDATE, names, headline, explanation)


def _compare(sample: _Sample, frozen: Any) -> dict[str, Any]:
    """By piece of the master."""
    before, after = ({key: each.cpu().double() for key, each in it.items()} for it in (sample.before, sample.after))
    gradient, move = sample.gradient.cpu().double(), after[WEIGHT] - before[WEIGHT]
    # A NaN that the optimizer was given is the gradient link's finding.
    finite = torch.stack([each.isfinite().all(1) for each in (gradient, *before.values())]).all(0)
    judged = finite & ~frozen
    found = {"frozen_moved": frozen & finite & move.ne(0).any(1), "moved": move.square().sum(1).where(judged, 0.0)}
    if sample.recipe is None:
        visible = (
            sample.rate * gradient.abs().clamp(max=1) > torch.finfo(sample.master.dtype).eps * before[WEIGHT].abs()
        )
        return {**found, "unknown": ~frozen, "due": judged & visible.any(1)}

    predicted = predict(sample.recipe, sample.count, gradient, before)

    def is_off(key: str) -> Any:
        start, end = before.get(key, 0 * gradient), after.get(key, 0 * gradient)
        change = (predicted[key] - start).norm(dim=1)
        allowed = _TOLERANCE * change + _FP32_ROUNDING * start.norm(dim=1) + torch.finfo(torch.float32).tiny * SAMPLE
        return judged & predicted[key].isfinite().all(1) & ~((end - predicted[key]).norm(dim=1) <= allowed)

    wanted = (predicted[WEIGHT] - before[WEIGHT]).where(judged.unsqueeze(1), 0.0)
    return {
        **found,
        "off": is_off(WEIGHT),
        "moments_off": sum((is_off(key).double() for key in predicted if key != WEIGHT), 0 * frozen),
        "error": (move - wanted).square().sum(1).where(judged, 0.0),
        "wanted": wanted.square().sum(1),
        "product": (move * wanted).sum(1).where(judged, 0.0),
    }
