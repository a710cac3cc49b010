"""Tries out a Trainer's own create_optimizer or create_scheduler, which a section of DeepSpeed's config bypasses.

Many only call Trainer's. So something is lost only where the result differs from both Trainer's and the config's.
"""

from __future__ import annotations

import copy
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..compat.engine import Engine
from ..compat.schedules import planned_rate
from ..compat.training_loop import TRAINER_MODULE
from ..terminal import inert
from ..utils.introspection import algorithm_of, learning_rate_of
from ..utils.lazy import torch
from ..utils.types import Optimizer

_MOST_STEPS = 20_000  # A schedule is followed this far.
_SAME_CURVE = 0.05  # Two schedules count as one if they stay within this share of the learning rate.


@contextmanager
def _on_trial(trainer: Any) -> Iterator[None]:
    """Lets the method build anew, and puts back what it has set on the Trainer, frozen or drawn."""
    before, trainable = dict(vars(trainer)), {param: param.requires_grad for param in trainer.model.parameters()}
    trainer.optimizer = trainer.lr_scheduler = None
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        vars(trainer).clear()
        vars(trainer).update(before)
        for param, flag in trainable.items():
            param.requires_grad_(flag)


def _own_and_usual(trainer: Any, method: str) -> list[Any]:
    return [getattr(trainer, method), getattr(sys.modules[TRAINER_MODULE].Trainer, method).__get__(trainer)]


def _family(optimizer: Optimizer) -> str:
    name = algorithm_of(optimizer)
    return next((each for each in ("muon", "adam", "adagrad", "lion", "lamb") if each in name), name)


def lost_optimizer(trainer: Any, engine: Engine) -> str:
    """Returns what the run lacks of the override's optimizer, or "". Weight decay is left to a warning."""
    built = []
    for create in _own_and_usual(trainer, "create_optimizer"):
        with _on_trial(trainer):
            optimizer = create() or trainer.optimizer
            groups = [({"lr": it.get("initial_lr", it.get("lr"))}, it["params"]) for it in optimizer.param_groups]
            rates = {id(it): learning_rate_of(group) for group, params in groups for it in params if it.requires_grad}
            built.append((optimizer, rates))
    (own, rates), (usual, usual_rates) = built
    is_chosen = _family(own) != _family(usual) or getattr(trainer, "optimizer_cls_and_kwargs", None) is not None
    if is_chosen and _family(own) != _family(engine.user_optimizer):
        return f"its {inert(type(own).__name__)}"
    if rates.keys() != usual_rates.keys():
        return "its choice of the parameters to train"
    for name, param in engine.model.named_parameters():
        if id(param) in rates:
            others = (usual_rates[id(param)], *engine.initial_lrs())
            if not any(math.isclose(rates[id(param)], other, rel_tol=1e-3) for other in others):
                return f"its learning rate of {rates[id(param)]:g} for {inert(name)}"
    return ""


def lost_schedule(trainer: Any, engine: Engine) -> str:
    """Returns where the run leaves the override's schedule, or "". The warm-up's shape is left to a warning."""
    total, peak = trainer.state.max_steps, trainer.args.learning_rate
    curves: list[list[float]] = []
    for create in _own_and_usual(trainer, "create_scheduler"):
        with _on_trial(trainer):
            trainer.args = copy.copy(trainer.args)
            trainer.optimizer = optimizer = torch.optim.SGD([torch.zeros(1)], peak)
            scheduler = create(num_training_steps=total, optimizer=optimizer) or trainer.lr_scheduler
            curves.append([])
            for _ in range(min(total, _MOST_STEPS)):
                curves[-1].append(learning_rate_of(optimizer.param_groups[0]))
                scheduler.step()
    own, usual = curves
    if own == usual:
        return ""
    # DeepSpeed's schedules lag a step behind torch's, so the neighbouring steps count too.
    for step in range(max(trainer.args.get_warmup_steps(total), own.index(max(own))) + 2, len(own)):
        planned = [planned_rate(engine.scheduler, each) for each in (step - 2, step - 1, step)]
        low, high = min(planned) - _SAME_CURVE * peak, max(planned) + _SAME_CURVE * peak
        if not (low <= own[step] <= high or abs(own[step] - usual[step]) <= _SAME_CURVE * peak):
            return f"its learning rate of {own[step]:.3g} in step {step + 1}"
    return ""
