"""A small token model in which a sample, a module or one rank's device can be at fault."""

import math
import os
import random

import numpy
import torch
from torch.utils.checkpoint import checkpoint

import ds_gradfix
from ds_gradfix.compat.own_partition import is_partitioned, partition_of
from ds_gradfix.verify.replay import probe

ROWS, TOKENS, WIDTH = 3, 5, 8
BAD_FORWARD, BAD_BACKWARD = 14, 15  # These tokens are the bad samples.
BROKEN = "PLANTED_DEVICE_FAULT"  # A device's state is no part of the model, and so lies in the environment.


def is_broken(where):
    return os.environ.get(BROKEN) == where and os.environ["RANK"] == "1"


class Gate(torch.nn.Module):
    def forward(self, hidden, input_ids):
        hidden = hidden * (math.nan if is_broken("forward") else 1)
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * (math.nan if is_broken("backward") else 1))
        sign, offset = (1 - factor * (input_ids == token)[..., None] for factor, token in [(2, 14), (1, 15)])
        return hidden + sign.to(hidden).log() + (hidden - hidden.detach() + offset.to(hidden)).sqrt()


class Model(torch.nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.gate, self.reentrant = torch.nn.Embedding(16, WIDTH), Gate(), reentrant
        self.mix = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Dropout(0.2), torch.nn.LayerNorm(WIDTH))
        self.head = torch.nn.Linear(WIDTH, 2)

    def block(self, hidden, input_ids):
        return self.gate(self.mix(hidden), input_ids)

    def forward(self, input_ids, features):
        hidden = (self.embed(input_ids) + features) * (1 + random.random() + numpy.random.rand())
        features.zero_()
        if self.reentrant is None:
            return self.head(self.block(hidden, input_ids))
        return self.head(checkpoint(self.block, hidden, input_ids, use_reentrant=self.reentrant))


def build(case, model):
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(probe.rank())
    return probe.build(case, model, torch.optim.AdamW(model.parameters(), 1e-2))


def take_step(engine, fault=None, call=None):
    """Plants the fault on rank 1, in the last micro-batch, in row 2 at position 3. Returns that step's incident."""
    dtype = next(engine.module.parameters()).dtype
    for left in reversed(range(engine.gradient_accumulation_steps())):
        input_ids, targets = torch.randint(14, (ROWS, TOKENS)), torch.randn(ROWS, TOKENS, 2)
        features, here = torch.randn(ROWS, TOKENS, WIDTH).to(dtype), None if left or probe.rank() != 1 else fault
        input_ids[2, 3] = {"forward": BAD_FORWARD, "backward": BAD_BACKWARD}.get(here, 0)
        features[2, 3] *= math.nan if here == "data" else 1
        targets[2, 3] *= math.nan if here == "loss" else 1
        os.environ[BROKEN] = here.split()[1] if here and " " in here else ""
        engine.backward(((call or engine)(input_ids, features=features).float() - targets).square().mean())
        input_ids.zero_()  # A loader may refill its buffers.
        if here and here.startswith("once"):
            os.environ[BROKEN] = ""
        engine.step()
    os.environ[BROKEN] = ""
    incident = ds_gradfix.last_incident(engine)
    return incident if incident and incident.step == engine.global_steps else None


def own_weights(model):
    """ZeRO-3's padding is not initialised, and is left out."""
    return [partition_of(each).values if is_partitioned(each) else each for each in model.parameters()]


def bits_of(engine):
    """Returns all that a second run must leave alone."""
    weights = own_weights(engine.module)
    return repr(
        [
            [each.tolist() for each in (*weights, *engine.module.buffers(), torch.rand(1))],
            [(each.requires_grad, each.grad is None) for each in engine.module.parameters()],
            (random.random(), numpy.random.rand(), engine.micro_steps, engine.skipped_steps),
            (ds_gradfix.last_step(engine), ds_gradfix.last_audit(engine)),
            {name: each.times_acted for name, each in ds_gradfix.status(engine).patches.items()},
        ]
    )
