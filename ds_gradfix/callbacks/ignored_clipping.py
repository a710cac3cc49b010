"""Stops a run whose script clips in a way that DeepSpeed cannot apply, once that would have changed an update."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ..compat import parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.loop_calls import ScriptClip
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Family, Feature
from ..step import Listener, Phase, Step
from ..utils.lazy import torch
from ..utils.tensors import as_floats, chunks, sum_of_squares
from .base import Callback

_ROUNDING = 1.02  # Two limits that are this close give the same update in bf16.
_REMEDY = (
    "DeepSpeed can only clip the 2-norm of all gradients. Clip that in the script, with clip_grad_norm_ on all "
    'trainable parameters, or leave it to "gradient_clipping" in the config.'
)
_EXCEEDED = "The script clips {what} of gradients to {limit:g}, but this step would apply {size:.4g}. " + _REMEDY
_LATE = (
    "The script clips to {limit:g} after accelerate has applied a gradient of norm {norm:.4g}. Clip right after "
    'accelerator.backward() and before reading the norm, or set "gradient_clipping" in the config to that limit.'
)
_OVERWRITTEN = (
    "The script clips gradients of norm {size:.4g} to {limit:g}, and then sets them with safe_set_full_grad or its "
    "like. DeepSpeed can only clip in the step, when they are gone. Clip only after the last such call."
)


class Bound(NamedTuple):
    limit: float
    order: float  # This is the order of the norm that the script clips.
    params: set[int]  # These are ids.
    overwritten_norm: float | None = None  # This rank's part had this norm when the script began to set gradients.

    def may_be_exceeded(self, norm: float) -> bool:
        """Takes the 2-norm of the whole gradient that is about to be applied."""
        return self.order < 2 or self.overwritten_norm is not None or norm > _ROUNDING * self.limit

    def join(self, norms: list[float]) -> float:
        order = self.order
        return max(norms, default=0.0) if order == math.inf else sum(each**order for each in norms) ** (1 / order)


class IgnoredClipping(Callback):
    subject = "The check of the script's clipping"
    _applied_limit = _ignored_limit = math.inf  # These are the lowest that the script has asked for.
    _has_warned = _is_measured = _has_had_bound = _has_found_excess = False
    _all_ranks_clip: bool | None = None  # One rank may clip alone. It asks the others again only after a pause.

    def start(self) -> None:
        self._bounds: list[Bound] = []  # The script has asked for these in this step, and DeepSpeed cannot apply them.

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.NORM_KNOWN: self._check_bounds}

    def outer_hooks(self) -> Hooks:
        hooks = [points.SCRIPT_CLIP.on(self._around_clipping)]
        if self._ignored_limit < math.inf:
            hooks.append(points.ENGINE_STEP.on(self.observing(self._judge_clipping)))
        return hooks

    def _check_bounds(self, step: Step) -> None:
        bounds, self._bounds = self._bounds, []
        if not (bounds or self._all_ranks_clip):
            self._all_ranks_clip = None
        elif step.norm_is_shared and not (step.norm_is_bad or self._has_found_excess):
            bounds = [each for each in bounds if each.may_be_exceeded(step.norms()[1] or 0)]
            if bounds and self._all_ranks_clip is None:
                self._all_ranks_clip = parallel.all_ranks_are_here(self.adapter.engine, "clip")
            if self._all_ranks_clip:
                cause = self.run_collective(lambda: self._find_excess(step, bounds))
                self._has_found_excess = bool(cause)
                self.stop_now("ignored-clipping", cause)

    def _find_excess(self, step: Step, bounds: list[Bound]) -> str | None:
        """Measures the gradient as the step would apply it, after any clipping that does take effect."""
        gradients, (before, after) = step.gradients(), step.norms()
        factor = step.clip_factor(before or 0) / step.loss_scale
        # Without a wrapper, DeepSpeed may have clipped them already. If in doubt, the smaller size counts.
        if self.run.family is Family.PLAIN and not (self.run.moe or self.run.tensor_parallel):
            norm = float(sum_of_squares([each.values for each in gradients])) ** 0.5
            factor = (after or 0) / norm if norm else 0
        values = {id(each.param): each.values for each in gradients if each.values.numel()}
        own = []
        for bound in bounds:
            parts = (part for key in bound.params & values.keys() for part in chunks(values[key]))
            norms = as_floats([torch.linalg.vector_norm(each.float(), bound.order) for each in parts])
            own.append(factor * bound.join(norms) if bound.overwritten_norm is None else bound.overwritten_norm)
        asked, sizes = zip(*self.exchange(parallel.gather_everywhere, ([each[:2] for each in bounds], own)))
        are_disjoint = self.adapter.shards_gradients and not self.run.tensor_parallel
        for bound, *norms in zip(bounds, *sizes) if all(each == asked[0] for each in asked) else ():
            if (size := bound.join(norms) if are_disjoint else max(norms)) > _ROUNDING * bound.limit:
                what = "the largest element" if bound.order == math.inf else f"a {bound.order:g}-norm"
                return (_EXCEEDED if bound.overwritten_norm is None else _OVERWRITTEN).format(
                    what=what, limit=bound.limit, size=size
                )
        return None

    def _around_clipping(self, clip: ScriptClip, adapter: OptimizerAdapter) -> object:
        self.stop_now("ignored-clipping", self.run_local(self._see_clipping, clip))
        return clip.proceed()

    def _see_clipping(self, clip: ScriptClip) -> str | None:
        """Returns the cause of a stop, if the update is already made and the limit would have acted."""
        adapter, limit = self.adapter, clip.limit
        if not clip.is_in_vain or adapter.has_own_clipping:
            return None
        step, last, loop = adapter.step, adapter.history.last, adapter.training_loop
        applied = last.grad_norm_post_clip if last and not last.skipped and not step.backwards else None
        is_measured, masters = bool(step.backwards) and adapter.can_start_clipping, clip.masters
        is_binding = adapter.engine.step_would_update or (not clip.is_2_norm and self._other_limit == math.inf)
        # Nothing shows what a part's norm was in an update that is made, so the next one is held to the limit.
        is_late_part = clip.is_2_norm and adapter.can_start_clipping and (applied or 0) > _ROUNDING * limit
        if (is_late_part or (is_measured and is_binding)) and not clip.is_like_deepspeeds and clip.order > 0:
            behind = [it.param for it in adapter.master_slices if id(it.master) in masters] if masters else []
            params = adapter.parameters() if clip.covers_all else [*clip.params, *behind]
            self._bounds.append(Bound(limit, clip.order, set(map(id, params))))
            self._has_had_bound = True
        if not (clip.is_2_norm and adapter.can_start_clipping):
            self._is_measured = is_measured
            self._ignore(limit)
        elif clip.is_like_deepspeeds:
            self._applied_limit = min(self._applied_limit, limit)
            if is_measured and adapter.engine.at_boundary and limit < (adapter.clip_limit or math.inf):
                step.before_gradient_write.append(
                    partial(self.run_local, self._measure_before_write, limit, step.backwards)
                )
            stays_late = loop and (loop.updates_wait or (loop.is_trainer and not loop.in_micro_batch))
            if stays_late and applied is not None and applied > _ROUNDING * limit:
                return _LATE.format(limit=limit, norm=applied)
        return None

    def _measure_before_write(self, limit: float, backwards: int) -> None:
        if backwards != self.adapter.step.backwards:  # This is no longer the gradient that the script has clipped.
            return
        squares = sum_of_squares([each.values for each in self.adapter.final_gradients()])
        self._bounds.append(Bound(limit, 2, set(), float(squares) ** 0.5 / self.adapter.loss_scale))

    def _ignore(self, limit: float) -> None:
        if limit < self._ignored_limit:
            self._ignored_limit = limit
            self.renew_hooks()

    @property
    def _other_limit(self) -> float:
        return min(self.adapter.clip_limit or math.inf, self._applied_limit)

    def _judge_clipping(self, step: Call) -> None:
        if self._other_limit == math.inf and self.adapter.engine.step_would_update and not self._has_had_bound:
            self.adapter.engine.features.add(Feature.IGNORED_CLIPPING)
        elif not self._is_measured:
            self._warn_of_other_limit(self._ignored_limit)

    def _warn_of_other_limit(self, ignored: float) -> None:
        if ignored < self._other_limit < math.inf and not self._has_warned:
            self._has_warned = True
            self.warn(
                f"The script's clipping to {ignored:g} has no effect. "
                f"DeepSpeed clips the 2-norm of all gradients to {self._other_limit:g} instead."
            )
