"""Trains a tiny embedding classifier, whose rare words never come up, with one of DeepSpeed's 1-bit optimizers."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...audit import AuditRecord
from ...compat import adapters
from ...compat.engine import Engine
from ...utils.lazy import accelerator
from ..harness import cupy_stand_in
from ..harness.plugin import latest_audit
from .case import Case
from .model import DTYPES

WORDS, COMMON_WORDS, WIDTH, CLASSES, BATCH = 64, 32, 8, 4, 16
_LEARNING_RATES = {"OneBitAdam": 0.005, "ZeroOneAdam": 0.005, "OneBitLamb": 0.01}


class Classifier(nn.Module):
    def __init__(self, empty_param: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        if empty_param:
            self.empty = nn.Parameter(torch.zeros(0))
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.head(self.embedding(tokens)).float(), tokens % CLASSES)


@dataclass
class OnebitHistory:
    """What one rank has seen in each step."""

    digests: list[str] = field(default_factory=list)
    largest_moves: list[float] = field(default_factory=list)  # the largest change of any one weight
    audits: list[AuditRecord | None] = field(default_factory=list)
    compressions: int = 0
    skipped_steps: int = 0
    loss: float = math.nan  # at the end, over the common words


class OnebitTrainee:
    """Trains the classifier inside one rank. It takes its config and `empty_param` from the case."""

    def __init__(self, case: Case) -> None:
        import deepspeed

        if accelerator().device_name() == "cpu":
            cupy_stand_in.install()
        self.case, self.history = case, OnebitHistory()
        self.model = Classifier(case.empty_param).to(DTYPES[case.precision])
        config = case.deepspeed_config()
        config["optimizer"]["params"].setdefault("lr", _LEARNING_RATES[config["optimizer"]["type"]])
        self.engine, *_ = deepspeed.initialize(
            model=self.model, model_parameters=[{"params": list(self.model.parameters())}], config=config
        )
        adapter = adapters.adapter_for(Engine(self.engine))
        assert adapter is not None
        self.adapter = adapter
        self._count_compressions(self.engine.basic_optimizer.comm_backend_handle)

    def _count_compressions(self, backend: Any) -> None:
        original = backend.compressed_allreduce

        def counted(*args: Any) -> Any:
            self.history.compressions += 1
            return original(*args)

        backend.compressed_allreduce = counted

    def weights(self) -> torch.Tensor:
        return torch.cat([piece.of(piece.master).flatten().float().cpu() for piece in self.adapter.master_slices])

    def train_to(self, last_step: int) -> OnebitHistory:
        engine, history = self.engine, self.history
        for step in range(engine.global_steps, last_step):
            before = self.weights()
            for micro in range(self.case.accumulation):
                generator = torch.Generator().manual_seed((step * 100 + micro) * 100 + engine.global_rank)
                tokens = torch.randint(COMMON_WORDS, (BATCH,), generator=generator).to(engine.device)
                engine.backward(engine(tokens) * self._fault_factor(step))
                engine.step()
            after = self.weights()
            history.audits.append(latest_audit(engine))
            history.digests.append(hashlib.sha256(after.numpy().tobytes()).hexdigest())
            history.largest_moves.append(float((after - before).abs().max()))
        history.skipped_steps = engine.skipped_steps
        with torch.no_grad():
            history.loss = float(self.model(torch.arange(COMMON_WORDS, device=engine.device)))
        return history

    def _fault_factor(self, step: int) -> float:
        fault = self.case.fault
        if fault is not None and (step, self.engine.global_rank) == (fault.step, fault.rank % self.case.ranks):
            return fault.value
        return 1.0
