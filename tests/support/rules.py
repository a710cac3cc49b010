"""Helpers for the tests of the design's rules. They go through `HOOK_POINTS`, so they cover later ones too."""

from collections import Counter
from contextlib import contextmanager

from ds_gradfix.callbacks.base import Callback
from ds_gradfix.compat.hooks import points
from ds_gradfix.runtime import chains
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.ranks import scratch_folder


def everything_on():
    """The settings with which every callback has work in every step."""
    return {"audit_every": 1, "layer_norms_every": 1, "skip_spikes": 1000, "journal": scratch_folder() / "journal"}


def add_callback(hook, chosen=None, inner=False):
    """In a fresh rank, adds a callback that runs hook(callback, name, call) at the chosen hook points, or at all."""

    class Added(Callback):
        subject = "The test's callback"

        def hooks(self):
            names = points.HOOK_POINTS if chosen is None else chosen
            return [
                points.HOOK_POINTS[name].on(lambda call, adapter, name=name: hook(self, name, call)) for name in names
            ]

    setattr(Added, "inner_hooks" if inner else "outer_hooks", Added.hooks)
    chains.CALLBACKS = (*chains.CALLBACKS[:-1], Added, chains.CALLBACKS[-1])  # The audit stays last.


@contextmanager
def counting_collectives():
    from torch.utils._python_dispatch import TorchDispatchMode

    counts = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "c10d":
                counts[str(operator)] += 1
            return operator(*args, **kwargs or {})

    with Counting():
        yield counts


def evaluate(trainee):
    trainee.engine.eval()
    with torch.no_grad():
        if trainee.case.pipeline:
            trainee.engine.eval_batch(trainee.batch(0, each) for each in range(trainee.case.accumulation))
        else:
            trainee.engine(*trainee.batch(0, 0))
    trainee.engine.train()


def bits(trainee):
    snapshot = trainee.snapshot()
    parts = (*snapshot.weights.items(), *snapshot.masters.items())
    return [(name, part.tobytes()) for name, (_, part) in parts], snapshot.skipped_steps, snapshot.scheduler_steps
