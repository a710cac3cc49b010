"""Names, within the first steps, the trainable parameters that will never learn."""

from __future__ import annotations

import re
from collections import defaultdict
from enum import IntEnum
from typing import Any

from .. import messages
from ..compat import parallel
from ..compat.adapter import MasterSlice, OptimizerAdapter, full_size
from ..compat.call import Call, Hooks
from ..compat.seams import Seam
from ..facts import Run
from ..settings import Settings
from .graph_trace import GraphTrace
from .watcher import Watcher, checksum, grouped

VERDICT_STEP = 20
_TRACE_FROM_STEP = 3  # by now LoRA's A has its gradient, even after a first step with a learning rate of 0
_FACTOR = re.compile(r"(?<![^._])(a|b|down|up)(?![^._])", re.IGNORECASE)


class _Sign(IntEnum):
    """Of life, on any rank, in any step so far."""

    STEPPED = 0  # the optimizer was called on it
    GRADIENT = 1
    WEIGHT = 2  # is not all zeros
    MOVED = 3
    RATE_ROSE = 4


class DeadParameters(Watcher):
    def __init__(self, optimizer: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(optimizer, run, settings)
        names = {param: name for param, name in self.names().items() if full_size(param)}
        held = set(optimizer.optimized_parameters())
        self._outside = {param: name for param, name in names.items() if param not in held}
        self._frozen_at_first = {param for param in self._outside if not param.requires_grad}
        # Not yet seen to learn. The ranks of a data-parallel group keep the same list.
        self._suspects = {param: name for param, name in names.items() if param in held}
        self._signs: dict[Any, set[_Sign]] = defaultdict(set)
        self._rates: dict[Any, float] = {}
        self._trace: GraphTrace | None = None
        self._steps = self._applied = 0

    def outer_hooks(self) -> Hooks:
        return {Seam.MODEL_STEP: self._after_step}

    def inner_hooks(self) -> Hooks:
        return {Seam.INNER_STEP: self._look_at_update}

    def _look_at_update(self, step: Call, optimizer: OptimizerAdapter) -> object:
        if not self._suspects:
            return step.proceed()
        rates = optimizer.learning_rates()
        pieces = [each for each in optimizer.master_slices if each.param in self._suspects and each.master in rates]
        pieces = [each for each in pieces if each.param.requires_grad and each.master.is_contiguous()]
        before = [(_has_gradient(each), each.of(each.master).any(), checksum(each.of(each.master))) for each in pieces]
        result = step.proceed()
        seen = [(*flags, total != checksum(each.of(each.master))) for each, (*flags, total) in zip(pieces, before)]
        values = iter(parallel.as_floats([flag for flags in seen for flag in flags]))
        for piece in pieces:
            signs, rate = self._signs[piece.param], rates[piece.master]
            signs.add(_Sign.STEPPED)
            signs.update(sign for sign in (_Sign.GRADIENT, _Sign.WEIGHT, _Sign.MOVED) if next(values))
            if rate > self._rates.get(piece.param, rate):
                signs.add(_Sign.RATE_ROSE)
            self._rates[piece.param] = rate
        return result

    def _after_step(self, step: Call, optimizer: OptimizerAdapter) -> object:
        result = step.proceed()
        self._steps += 1
        self._applied += not optimizer.skipped
        self._report_outsiders()
        if not self._suspects:
            return result
        self._share_signs()
        if self._steps == _TRACE_FROM_STEP:
            self._start_trace()
        elif self._steps == VERDICT_STEP - 1 and self._trace is not None:
            self._trace.follow_graph()
        elif self._steps == VERDICT_STEP and self._suspects:
            self._report_suspects()
        if self._steps == VERDICT_STEP or not self._suspects:
            self.detach()
        return result

    def detach(self) -> None:
        if self._trace is not None:
            self._trace.remove()
        self._suspects, self._rates, self._trace = {}, {}, None
        self._signs.clear()

    def _report_outsiders(self) -> None:
        """At any step, since unfreezing is often part of a schedule."""
        trainable = [param for param in self._outside if param.requires_grad]
        if not trainable:
            return
        held = set(self.optimizer.optimized_parameters())  # a plain optimizer can be given more
        late: list[str] = []
        left_out: list[str] = []
        for param in trainable:
            name = self._outside.pop(param)
            if param not in held:
                (late if param in self._frozen_at_first else left_out).append(name)
        if late:
            self.warn_for_stage(
                f"Unfrozen after deepspeed.initialize(), and so never updated: {grouped(late)}. "
                "Have them trainable and in the optimizer when the engine is built, and freeze them after that."
            )
        if left_out:
            self.warn_for_stage(
                f"Trainable but not in the optimizer, and so never updated: {grouped(left_out)}. "
                "Build the optimizer after adding them to the model, or freeze them."
            )

    def _share_signs(self) -> None:
        """A rank sees only its own partition, and its own batches."""
        rows = [[sign in self._signs[param] for sign in _Sign] + [not param.requires_grad] for param in self._suspects]
        for param, (*signs, frozen) in zip(
            list(self._suspects), parallel.max_over_replicas(self.optimizer.engine, rows)
        ):
            self._signs[param] = {sign for sign in _Sign if signs[sign]}
            if frozen or {_Sign.GRADIENT, _Sign.MOVED} <= self._signs[param]:
                del self._suspects[param], self._signs[param]

    def _start_trace(self) -> None:
        silent = {param: name for param, name in self._suspects.items() if _Sign.GRADIENT not in self._signs[param]}
        if silent:
            self._trace = GraphTrace(self.optimizer.engine.module, silent)

    def _report_suspects(self) -> None:
        optimizer = self.optimizer
        if not self._applied:
            lowest = optimizer.lowest_loss_scale
            if lowest is None or optimizer.loss_scale <= lowest:
                hint = "Lower fp16's loss_scale, set it to 0 for a dynamic one, or use bf16."
                remedy = (
                    hint if self.run.precision == "fp16" and lowest is None else "The earlier warnings name the source."
                )
                messages.warn(f"No weight has moved: each of the first {VERDICT_STEP} steps overflowed. {remedy}")
            return
        reached, ends = (self._trace.reached, self._trace.cuts()) if self._trace else (set(), {})
        anywhere = parallel.max_over_replicas(optimizer.engine, [param in reached for param in self._suspects])
        zeros = [
            name for param, name in self._suspects.items() if self._signs[param] - {_Sign.RATE_ROSE} == {_Sign.STEPPED}
        ]
        twins = _products_of_zeros(zeros)
        findings: dict[str, list[str]] = defaultdict(list)
        cuts: dict[str, list[str]] = defaultdict(list)
        for (param, name), was_reached in zip(self._suspects.items(), anywhere):
            signs = self._signs[param]
            if _Sign.GRADIENT in signs:
                if _Sign.RATE_ROSE not in signs and self._applied > 1:  # a warm-up may not have got far yet
                    findings[_STUCK].append(name)
            elif was_reached:
                if name in twins:
                    findings[_ALL_ZERO].append(name)
            elif self._in_merged_adapter(name):
                findings[_MERGED].append(name)
            elif param in ends:
                place, why = ends[param]
                findings[why].append(name)
                cuts[why].append(place)
        for why, names in findings.items():
            what = "no movement" if why is _STUCK else "no gradient"
            cut = f" The graph ends at {grouped(dict.fromkeys(cuts[why]))}." if why in cuts else ""
            self.warn_for_stage(f"Trainable, but {what} in {VERDICT_STEP} steps: {grouped(names)}.{cut} {why}")

    def _in_merged_adapter(self, name: str) -> bool:
        module = self.optimizer.engine.module
        for part in name.split(".")[:-1]:
            module = getattr(module, part)
            if getattr(module, "merged", False) is True or getattr(module, "disable_adapters", False) is True:
                return True
        return False


_STUCK = "They get gradients, but their learning rate is 0 or too small to change them. Check their parameter group."
_ALL_ZERO = "They start at zero and multiply each other, as LoRA's A and B do. Initialise one of them randomly."
_MERGED = "Their adapter is merged or disabled, so the forward passes it by. Call unmerge_adapter(), or enable it."


def _has_gradient(piece: MasterSlice) -> Any:
    gradient = piece.master.grad
    if gradient is None or gradient.is_sparse or not gradient.is_contiguous():
        return gradient is not None
    return piece.of(gradient).any()


def _products_of_zeros(names: list[str]) -> set[str]:
    """Those that have a twin whose name differs only in the factor: lora_A and lora_B, or down and up."""
    by_stem = defaultdict(list)
    for name in names:
        stem, count = _FACTOR.subn("", name)
        if count:
            by_stem[stem].append(name)
    return {name for twins in by_stem.values() if len(twins) > 1 for name in twins}
