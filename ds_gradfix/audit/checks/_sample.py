"""Samples a few elements of a master weight before and after the optimizer's step, and reads what they show."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...compat import gradient_path
from ...compat.optimizers.hyperparameters import Hyperparameters
from ...utils.elementwise import is_per_element
from ...utils.lazy import torch
from ...utils.types import Tensor
from ..state import STATE_KEYS
from ._prediction import WEIGHT, predict

SAMPLE = 32  # This many elements are spread evenly over each rank's part of each parameter.
LEAP = 200  # In learning rates. Without bias correction, Adam's largest step is about 7 of them.
_TOLERANCE = 0.01  # Kernels compute 1 - beta**step in fp32.
_TINY_SQUARE = 1e-16  # Adam's square of a smaller gradient underflows in fp32, which only a larger eps hides.
_FP32_ROUNDING = 2.0**-22  # This is relative to the values themselves.


@dataclass
class Sample:
    """The sample of one master weight. Its tensors have a row for each of the parameters in that."""

    params: list[Tensor]
    master: Tensor
    optimizer_state: Mapping[Tensor, Any]
    indices: Tensor
    hyperparameters: Hyperparameters | None  # It is None if the step cannot be predicted.
    learning_rate: float
    muon_decay: float
    steps_before: int
    gradient: Tensor
    before: dict[str, Tensor] = field(default_factory=dict)
    after: dict[str, Tensor] = field(default_factory=dict)

    def stood_still(self) -> Tensor:
        """Says of each parameter whether it had only zeros for a gradient, and has kept its weights and state."""
        same = [(self.after[key] == before).all(1) for key, before in self.before.items() if key in self.after]
        return torch.stack([*same, (self.gradient == 0).all(1).to(same[0].device)]).all(0).cpu()

    def take(self) -> dict[str, Tensor]:
        state = self.optimizer_state.get(self.master) or {}
        tensors = {WEIGHT: self.master, **{key: state[key] for key in STATE_KEYS if key in state}}
        return {key: it.detach().take(self.indices) for key, it in tensors.items() if is_per_element(it, self.master)}


class Evidence(NamedTuple):
    """What the samples show, with a number for each parameter. All of it adds up over the ranks."""

    frozen_moved: Tensor
    squared_move: Tensor
    # These compare a step with its prediction.
    weight_wrong: Tensor
    state_wrong: Tensor
    squared_error: Tensor
    squared_prediction: Tensor
    move_dot_prediction: Tensor
    # These are signs of gross faults in a step that cannot be predicted.
    unpredictable: Tensor
    should_move: Tensor
    leapt: Tensor
    muon_matrix: Tensor
    moved_as_sgd: Tensor


def examine(sample: Sample, frozen: Tensor, missed: Tensor) -> Evidence:
    """For each parameter, `frozen` says whether it must stand still, and `missed` how far its count is behind."""
    before, after = ({key: each.cpu().double() for key, each in it.items()} for it in (sample.before, sample.after))
    gradient, move = sample.gradient.cpu().double(), after[WEIGHT] - before[WEIGHT]
    # A NaN that the optimizer was given is for the gradient check to report.
    finite = torch.stack([each.isfinite().all(1) for each in (gradient, *before.values())]).all(0)
    judged = finite & ~frozen
    found = Evidence._make(torch.zeros_like(frozen) for _ in Evidence._fields)._replace(
        frozen_moved=frozen & finite & move.ne(0).any(1), squared_move=move.square().sum(1).where(judged, 0.0)
    )
    if sample.hyperparameters is None:
        return _with_gross_signs(found._replace(unpredictable=~frozen), sample, judged, before[WEIGHT], gradient, move)

    if getattr(sample.hyperparameters, "eps", 1) < _TINY_SQUARE:
        judged &= ~((gradient != 0) & (gradient.abs() < _TINY_SQUARE)).any(1)
    predicted = predict(sample.hyperparameters, sample.steps_before - missed.unsqueeze(1), gradient, before)

    def is_wrong(key: str) -> Tensor:
        start, end = before.get(key, 0 * gradient), after.get(key, 0 * gradient)
        change = (predicted[key] - start).norm(dim=1)
        allowed = _TOLERANCE * change + _FP32_ROUNDING * start.norm(dim=1) + torch.finfo(torch.float32).tiny * SAMPLE
        return judged & predicted[key].isfinite().all(1) & ~((end - predicted[key]).norm(dim=1) <= allowed)

    wanted = (predicted[WEIGHT] - before[WEIGHT]).where(judged.unsqueeze(1), 0.0)
    return found._replace(
        weight_wrong=is_wrong(WEIGHT),
        state_wrong=sum((is_wrong(key) for key in predicted if key != WEIGHT), found.state_wrong),
        squared_error=(move - wanted).square().sum(1).where(judged, 0.0),
        squared_prediction=wanted.square().sum(1),
        move_dot_prediction=(move * wanted).sum(1).where(judged, 0.0),
    )


def _with_gross_signs(
    found: Evidence, sample: Sample, judged: Tensor, weight: Tensor, gradient: Tensor, move: Tensor
) -> Evidence:
    rate = sample.learning_rate
    visible = rate * gradient.abs().clamp(max=1) > torch.finfo(sample.master.dtype).eps * weight.abs()
    by_gradient, by_decay = rate * gradient, rate * sample.muon_decay * weight
    allowed = _TOLERANCE / 10 * by_gradient.norm(dim=1)
    shapes = map(gradient_path.shape_orthogonalised, sample.params)
    is_matrix = torch.tensor([len(shape) > 1 for shape in shapes], device="cpu")
    muon_matrix = judged & is_matrix & (allowed > _FP32_ROUNDING * weight.norm(dim=1))
    return found._replace(
        should_move=judged & visible.any(1),
        leapt=judged & (move.abs().amax(1) > weight.abs().amax(1).clamp(min=LEAP * rate)),
        muon_matrix=muon_matrix,
        moved_as_sgd=muon_matrix & ((move + by_gradient + by_decay).norm(dim=1) <= allowed),
    )
