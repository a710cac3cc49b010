"""A few elements of a master weight, before and after the optimizer's step, and what they show."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...compat import gradient_path
from ...compat.optimizers.hyperparameters import Hyperparameters
from ...utils.elementwise import is_per_element
from ...utils.lazy import torch
from .prediction import STATE_KEYS, WEIGHT, predict

SAMPLE = 32  # elements of each rank's part of each parameter, from its first to its last
LEAP = 200  # times the rate. Without bias correction, Adam's largest step is about 7 times it.
_TOLERANCE = 0.01  # kernels take 1 - beta**step in fp32
_FP32_ROUNDING = 2.0**-22  # of the values themselves


@dataclass
class Sample:
    params: list[Any]
    master: Any
    state: Any  # the optimizer's, of all its masters
    places: Any
    hyperparameters: Hyperparameters | None
    rate: float
    muon_decay: float
    count: int  # of the steps taken before
    gradient: Any
    before: dict[str, Any]
    after: dict[str, Any]

    def take(self) -> dict[str, Any]:
        own = self.state.get(self.master) or {} if self.hyperparameters else {}
        tensors = {WEIGHT: self.master, **{key: own.get(key) for key in STATE_KEYS}}
        return {k: each.detach().take(self.places) for k, each in tensors.items() if is_per_element(each, self.master)}


def compare(sample: Sample, frozen: Any) -> dict[str, Any]:
    """By piece of the master."""
    before, after = ({key: each.cpu().double() for key, each in it.items()} for it in (sample.before, sample.after))
    gradient, move = sample.gradient.cpu().double(), after[WEIGHT] - before[WEIGHT]
    # A NaN that the optimizer was given is the gradient link's finding.
    finite = torch.stack([each.isfinite().all(1) for each in (gradient, *before.values())]).all(0)
    judged = finite & ~frozen
    found = {"frozen_moved": frozen & finite & move.ne(0).any(1), "moved": move.square().sum(1).where(judged, 0.0)}
    if sample.hyperparameters is None:
        signs = _signs_without_recipe(sample, before[WEIGHT], gradient, move)
        return {**found, "unknown": ~frozen, **{key: judged & each for key, each in signs.items()}}

    predicted = predict(sample.hyperparameters, sample.count, gradient, before)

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


def _signs_without_recipe(sample: Sample, weight: Any, gradient: Any, move: Any) -> dict[str, Any]:
    visible = sample.rate * gradient.abs().clamp(max=1) > torch.finfo(sample.master.dtype).eps * weight.abs()
    by_gradient, by_decay = sample.rate * gradient, sample.rate * sample.muon_decay * weight
    allowed = _TOLERANCE / 10 * by_gradient.norm(dim=1)
    shapes = map(gradient_path.shape_orthogonalised, sample.params)
    is_matrix = torch.tensor([len(shape) > 1 for shape in shapes], device="cpu")
    for_muon = is_matrix & (allowed > _FP32_ROUNDING * weight.norm(dim=1))
    return {
        "due": visible.any(1),
        "leapt": move.abs().amax(1) > weight.abs().amax(1).clamp(min=LEAP * sample.rate),
        "for_muon": for_muon,
        "as_sgd": for_muon & ((move + by_gradient + by_decay).norm(dim=1) <= allowed),
    }
