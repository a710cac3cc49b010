"""Predicts one step of SGD or Adam. A real torch.optim would run the script's global optimizer hooks."""

from __future__ import annotations

from collections.abc import Mapping

from ...compat.optimizers.hyperparameters import Adam, Hyperparameters, Sgd
from ...utils.types import Tensor

WEIGHT = "weight"


def predict(
    hyperparameters: Hyperparameters, steps_before: int | Tensor, gradient: Tensor, before: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the weight and the optimizer state after the step."""
    gradient = -gradient if hyperparameters.maximize else gradient
    if isinstance(hyperparameters, Sgd):
        return _sgd(hyperparameters, gradient, before)
    return _adam(hyperparameters, steps_before + 1, gradient, before)


def _sgd(sgd: Sgd, gradient: Tensor, before: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weight = before[WEIGHT]
    gradient = gradient + sgd.weight_decay * weight
    if not sgd.momentum:
        return {WEIGHT: weight - sgd.rate * gradient}
    earlier = before.get("momentum_buffer")
    velocity = gradient if earlier is None else sgd.momentum * earlier + (1 - sgd.dampening) * gradient
    direction = gradient + sgd.momentum * velocity if sgd.nesterov else velocity
    return {WEIGHT: weight - sgd.rate * direction, "momentum_buffer": velocity}


def _adam(adam: Adam, step: int | Tensor, gradient: Tensor, before: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weight, (first, second) = before[WEIGHT], adam.betas
    if adam.decoupled:
        weight = weight * (1 - adam.rate * adam.weight_decay)
    else:
        gradient = gradient + adam.weight_decay * weight
    mean = first * before.get("exp_avg", 0) + (1 - first) * gradient
    square = second * before.get("exp_avg_sq", 0) + (1 - second) * gradient.square()
    after = {"exp_avg": mean, "exp_avg_sq": square}
    if adam.amsgrad:
        square = after["max_exp_avg_sq"] = square.maximum(before.get("max_exp_avg_sq", square))
    if adam.corrects_bias:
        mean, square = mean / (1 - first**step), square / (1 - second**step)
    return {WEIGHT: weight - adam.rate * mean / (square.sqrt() + adam.eps), **after}
