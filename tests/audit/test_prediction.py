"""The audit's prediction of a step, against torch.optim."""

import math

import pytest

from ds_gradfix.audit.checks._prediction import WEIGHT, predict
from ds_gradfix.compat.optimizers.hyperparameters import hyperparameters_of
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.cpu import prepare_cpu


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.5, 0.6), "amsgrad": True}),
        ("Adam", {"maximize": True, "weight_decay": 0.1}),
        ("AdamW", {"weight_decay": 0.1, "eps": 0.5}),
    ],
)
def test_the_prediction_is_torchs_step(name, options):
    prepare_cpu()
    draw = torch.Generator().manual_seed(0)
    weight = torch.randn(50, generator=draw).double()
    optimizer = getattr(torch.optim, name)([weight], lr=0.1, **options)

    def state():  # Older torch keeps None for a momentum that is not used.
        return {key: value for key, value in {WEIGHT: weight, **optimizer.state[weight]}.items() if value is not None}

    for step in range(4):
        weight.grad = torch.randn(50, generator=draw).double()
        before = {key: value.clone() for key, value in state().items()}
        predicted = predict(hyperparameters_of(optimizer, optimizer.param_groups[0]), step, weight.grad, before)
        optimizer.step()
        after = state()
        assert set(predicted) == set(after) - {"step"}
        assert all(math.isclose(value.dist(after[key]), 0, abs_tol=1e-9) for key, value in predicted.items())
