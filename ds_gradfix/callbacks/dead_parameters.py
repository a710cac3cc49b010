"""Finds, within the first steps, trainable parameters that will never learn. It stops where no script can mean that."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from ..compat import parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.optimizers.adapter import MasterSlice, OptimizerAdapter, full_size
from ..run_info import Run
from ..settings import Settings
from ..step import Listener, Phase, Step
from ..utils.introspection import has_builtin_step, has_step_hooks
from ..utils.lazy import torch
from ..utils.naming import grouped
from ..utils.tensors import any_nonzero, as_floats, checksum
from ..utils.types import Tensor
from .graph_trace import CHECKPOINTED, GraphTrace
from .probe import ProbingCallback

VERDICT_STEP = 20
_STOP = "dead-parameters"
_TRACE_FROM_STEP = 3  # By now LoRA's A has its gradient, even after a first step with a learning rate of 0.
_EFFECTIVE_LR = 1e-7  # From this learning rate on, a step of Adam changes an ordinary fp32 weight.
# What follows "lora_" comes first, since an adapter may be named "task_a".
_FACTOR = re.compile(r"(.*lora_|.*)(?<![^._])(?:a|b|down|up)(?![^._])(.*)(?<!bias)", re.IGNORECASE)


class _Sign(IntEnum):
    """What has been seen of a parameter, on any rank, in any step so far."""

    STEPPED = 0
    GRADIENT = 1
    NONZERO_WEIGHT = 2
    MOVED = 3
    LR_RISES = 4  # This one is about the latest applied step alone.


class _BeforeUpdate(NamedTuple):
    piece: MasterSlice
    lr: float
    flags: tuple[Tensor | bool, Tensor]  # They say whether the gradient and the weight are nonzero.
    checksum: Tensor


class DeadParameters(ProbingCallback):
    """Every optimized parameter is a suspect until it has had a gradient and has moved.

    At VERDICT_STEP, suspects without a gradient are reported if a trace of the graph has found the cause. Those that
    do not move are reported once their warm-up is over. With no suspect left, the callback removes its hooks.
    """

    subject = "The search for parameters that never learn"
    spans_all_ranks = False  # Each pipeline stage has suspects of its own.
    probe: GraphTrace | None

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._watching = True
        self._suspects: dict[Tensor, str] = {}  # They are the same within a data-parallel group.
        self._signs: dict[Tensor, set[_Sign]] = defaultdict(set)
        self._lrs: dict[Tensor, float] = {}
        self._lr_rises: dict[Tensor, bool] = {}  # This is what this rank has seen.
        self._before: list[_BeforeUpdate] = []
        self._steps = self._applied = 0
        self._some_have_moved = False

    def start(self) -> None:
        held = set(self.adapter.optimized_parameters())
        self._suspects = {param: name for param, name in self.names().items() if param in held and full_size(param)}

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.RECORDED: self._after_step}

    def inner_hooks(self) -> Hooks:
        return [points.INNER_STEP.on(self.observing(self._before_update, self._after_update))] if self._watching else ()

    def _before_update(self, step: Call) -> None:
        if not (self._suspects and self.adapter.ranks_are_together):
            return
        lrs, self._before = self.adapter.learning_rates(), []
        for piece in self.adapter.master_slices:
            if piece.param in self._suspects and piece.master in lrs:
                weight, gradient = piece.of(piece.master), piece.master.grad
                flags = gradient is not None and any_nonzero(piece.of(gradient)), any_nonzero(weight)
                self._before.append(_BeforeUpdate(piece, lrs[piece.master], flags, checksum(weight)))

    def _after_update(self, step: Call) -> None:
        before, self._before = self._before, []
        if not before:
            return
        seen = [(*flags, earlier != checksum(piece.of(piece.master))) for piece, _, flags, earlier in before]
        values = iter(as_floats([flag for flags in seen for flag in flags]))
        for piece, lr, _, _ in before:
            signs = self._signs[piece.param]
            signs.add(_Sign.STEPPED)
            signs.update(sign for sign in (_Sign.GRADIENT, _Sign.NONZERO_WEIGHT, _Sign.MOVED) if next(values))
            self._lr_rises[piece.param] = lr > self._lrs.get(piece.param, lr)
            self._lrs[piece.param] = lr

    def _after_step(self, step: Step) -> None:
        if self._watching and step.shared_number:
            self._steps += 1
            self._applied += not step.skipped
            self._watching = bool(self.run_collective(self._review_suspects))
            if not self._watching:
                self.detach()
                self.renew_hooks()
            self.adapter.engine.raise_if_stopped()

    def _review_suspects(self) -> bool:
        """Returns whether to go on watching."""
        self._share_signs()
        if self._steps == _TRACE_FROM_STEP:
            self._start_trace()
        elif self._steps == _TRACE_FROM_STEP + 1 and self.probe is not None:
            self._report_checkpointed(self.probe)
        elif self._steps == VERDICT_STEP - 1 and self.probe is not None:
            self.probe.follow_graph()
        elif self._steps == VERDICT_STEP and self._suspects:
            self._report_without_gradient()
        if self._steps >= VERDICT_STEP and self._suspects:
            self._report_unmoved()
        return bool(self._suspects)

    def detach(self) -> None:
        super().detach()
        self._suspects, self._lrs, self._lr_rises, self._before = {}, {}, {}, []
        self._signs.clear()

    def _share_signs(self) -> None:
        """A rank sees only its own partition, and its own batches."""
        for param in self._suspects:
            self._signs[param].discard(_Sign.LR_RISES)
            if self._lr_rises.get(param):
                self._signs[param].add(_Sign.LR_RISES)
        rows = [[sign in self._signs[param] for sign in _Sign] + [not param.requires_grad] for param in self._suspects]
        for param, (*signs, frozen) in zip(list(self._suspects), self.exchange(parallel.max_over_replicas, rows)):
            self._signs[param] = {sign for sign in _Sign if signs[sign]}
            self._some_have_moved |= _Sign.MOVED in self._signs[param]
            if frozen or {_Sign.GRADIENT, _Sign.MOVED} <= self._signs[param]:
                del self._suspects[param], self._signs[param]

    def _start_trace(self) -> None:
        silent = {param: name for param, name in self._suspects.items() if _Sign.GRADIENT not in self._signs[param]}
        if silent:
            self.probe = GraphTrace(self.adapter.engine.model, self.run_local, silent)
            self.probe.attach()
            self.renew_hooks()

    def _report_checkpointed(self, probe: GraphTrace) -> None:
        """No later batch can change this cause, so it need not wait for VERDICT_STEP."""
        places = {param: place for param, (place, why) in probe.cuts().items() if why == CHECKPOINTED}
        rows = [[param in places, param in probe.reached] for param in self._suspects]
        anywhere = zip(list(self._suspects), self.exchange(parallel.max_over_replicas, rows))
        dead = [param for param, (is_cut, was_reached) in anywhere if is_cut and not was_reached]
        if dead := [param for param in dead if _Sign.GRADIENT not in self._signs[param]]:
            cuts = [places[param] for param in dead if param in places]
            self._report(CHECKPOINTED, [self._suspects.pop(param) for param in dead], cuts)

    def _report(self, why: str, names: list[str], cuts: list[str]) -> None:
        cut = f" The graph ends at {grouped(dict.fromkeys(cuts))}." if cuts else ""
        text = f"Trainable, but no gradient in {self._steps} steps: {grouped(names)}.{cut} {why}"
        is_lora = why == _ALL_ZERO and any("lora_" in name for name in names)
        if is_lora or (why == CHECKPOINTED and self._steps < VERDICT_STEP):
            self.stop_for_stage(_STOP, text)
        else:
            self.warn_for_stage(text)

    def _report_without_gradient(self) -> None:
        """Afterwards, only those that have a gradient are still watched."""
        adapter = self.adapter
        if not self._applied:
            self._suspects = {}
            lowest = adapter.lowest_loss_scale
            if lowest is None or adapter.loss_scale <= lowest:
                remedy = "The earlier warnings name the source."
                if self.run.precision == "fp16" and lowest is None:
                    remedy = "Lower fp16's loss_scale, set it to 0 for a dynamic one, or use bf16."
                self.warn(f"No weight has moved: each of the first {VERDICT_STEP} steps overflowed. {remedy}")
            return
        reached, ends = (self.probe.reached, self.probe.cuts()) if self.probe else (set(), {})
        anywhere = self.exchange(parallel.max_over_replicas, [param in reached for param in self._suspects])
        zeros = [
            name for param, name in self._suspects.items() if self._signs[param] - {_Sign.LR_RISES} == {_Sign.STEPPED}
        ]
        twins = _products_of_zeros(zeros)
        findings: dict[str, list[str]] = defaultdict(list)
        cuts: dict[str, list[str]] = defaultdict(list)
        for (param, name), was_reached in zip(self._suspects.items(), anywhere):
            if _Sign.GRADIENT in self._signs[param]:
                continue
            if was_reached:
                if name in twins:
                    findings[_ALL_ZERO].append(name)
            elif self._in_merged_adapter(name):
                findings[_MERGED].append(name)
            elif param in ends:
                place, why = ends[param]
                findings[why].append(name)
                cuts[why].append(place)
        for why, names in findings.items():
            self._report(why, names, cuts[why])
        super().detach()
        self._suspects = {param: name for param, name in self._suspects.items() if _Sign.GRADIENT in self._signs[param]}

    def _report_unmoved(self) -> None:
        """A warm-up may not have got far yet, so each is judged once its learning rate has stopped rising."""
        stuck = [param for param in self._suspects if _Sign.LR_RISES not in self._signs[param]]
        if not stuck or self._applied < 2:
            return
        lrs = torch.tensor([self._lrs.get(param, 0.0) for param in stuck], device="cpu")
        lr = float(self.exchange(parallel.reduce_over_replicas, lrs, "MAX").max())
        names, optimizer = [self._suspects.pop(param) for param in stuck], self.adapter.inner
        if lr < _EFFECTIVE_LR:
            if self._some_have_moved and (lr == 0 or self._is_scheduled()):
                return  # A schedule may hold one group back while the others learn.
            why = f"They get gradients, but their group's learning rate is {lr:.3g}, too small to change them."
        elif has_step_hooks(optimizer) or not has_builtin_step(optimizer):
            return  # A script's own optimizer may update seldom.
        else:
            why = (
                f"They get gradients at a learning rate of {lr:.3g}, and still the step of {type(optimizer).__name__} "
                "does not change them. Either its kernel does nothing, or the update is lost in rounding."
            )
        text = f"Trainable, but no movement in {self._steps} steps: {grouped(names)}. {why}"
        if lr >= _EFFECTIVE_LR and not (self._some_have_moved or self._suspects):
            self.stop_for_stage(_STOP, f"{text} No other weight has moved either. Raise the learning rate.")
        else:
            self.warn_for_stage(text)

    def _is_scheduled(self) -> bool:
        has_torch_scheduler = any("initial_lr" in group for group in self.adapter.inner.param_groups)
        return has_torch_scheduler or self.adapter.engine.scheduler is not None

    def _in_merged_adapter(self, name: str) -> bool:
        module: object = self.adapter.engine.model
        for part in name.split(".")[:-1]:
            module = getattr(module, part, None)  # The script may have deleted it since.
            if getattr(module, "merged", False) is True or getattr(module, "disable_adapters", False) is True:
                return True
        return False


_ALL_ZERO = "They start at zero and multiply each other, as LoRA's A and B do. Initialise one of them randomly."
_MERGED = "Their adapter is merged or disabled, so the forward skips it. Call unmerge_adapter(), or enable it."


def _products_of_zeros(names: list[str]) -> set[str]:
    """Returns the names with a twin that differs only in the last factor: lora_A and lora_B, or down and up."""
    by_stem = defaultdict(list)
    for name in names:
        if match := _FACTOR.fullmatch(name):
            by_stem[match.groups()].append(name)
    return {name for twins in by_stem.values() if len(twins) > 1 for name in twins}
