"""Notes the runtime features of a script's training loop for which the run is stopped."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..compat import parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.loop_calls import ScriptClip
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.optimizers.bf16 import Bf16Adapter
from ..run_info import Family, Feature
from ..step import Listener, Phase, Step
from ..utils import graph, rendezvous
from ..utils.lazy import torch
from ..utils.tensors import as_floats, checksum, chunks, sum_of_squares
from .base import Callback
from .probe import tensors_in

_DIVISOR = "ds_gradfix_divisor"
_ROUNDING = 1.02  # Two limits that are this close give the same update in bf16.
_REMEDY = (
    "DeepSpeed can only clip the 2-norm of all gradients. Clip that in the script, with clip_grad_norm_ on all "
    'trainable parameters, or leave it to "gradient_clipping" in the config.'
)
_PARTIAL = "The script clips some parameters to {limit:g}, and the norm of all gradients is {norm:.4g}. " + _REMEDY
_EXCEEDED = "The script clips {what} of gradients to {limit:g}, but this step would apply {size:.4g}. " + _REMEDY
_LATE = (
    "The script clips to {limit:g} after accelerate has applied a gradient of norm {norm:.4g}. Clip right after "
    'accelerator.backward() and before reading the norm, or set "gradient_clipping" in the config to that limit.'
)
_SEVERAL_UPDATES = (
    "The script calls optimizer.step() once where accelerator.backward() has made {count} updates. Put the backwards "
    "of one step into one accumulate() block, or set gradient_accumulation_steps to their number."
)


class Bound(NamedTuple):
    limit: float
    order: float  # This is the order of the norm that the script clips.
    params: set[int]  # These are ids.

    def join(self, norms: list[float]) -> float:
        order = self.order
        return max(norms, default=0.0) if order == math.inf else sum(each**order for each in norms) ** (1 / order)


class LoopFeatures(Callback):
    subject = "The check of the script's clipping and accumulation"
    _applied_limit = _ignored_limit = math.inf  # These are the lowest that the script has asked for.
    _has_warned = _is_measured = _has_had_bound = False
    _all_ranks_clip: bool | None = None  # It is settled by the first step that may exceed a bound.
    _updates = 0  # accelerator.backward() has made these since the last optimizer.step().
    _had_several_updates = False
    _stops: frozenset[str] = frozenset()

    def start(self) -> None:
        self._bounds: list[Bound] = []  # The script has asked for these in this step, and DeepSpeed cannot apply them.

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.NORM_KNOWN: self._check_bounds, Phase.VERDICT: self._see_verdict}

    def outer_hooks(self) -> Hooks:
        hooks = [points.SCRIPT_CLIP.on(self._around_clipping), points.LOOP_STEP.on(self._count_updates)]
        if self._ignored_limit < math.inf:
            hooks.append(points.ENGINE_STEP.on(self.observing(self._judge_clipping)))
        if self.adapter.training_loop and not self.adapter.training_loop.has_had_backward:
            hooks.append(points.BACKWARD.on(self.observing(self._compare_counts)))
        return hooks

    def _compare_counts(self, backward: Call) -> None:
        engine, loop = self.adapter.engine, self.adapter.training_loop
        if loop and loop.has_had_backward:
            if loop.loses_count(engine):
                engine.features.add(Feature.TWO_COUNTS)
            self.renew_hooks()

    def _stop(self, name: str, cause: str | None) -> None:
        """This raises, so keep it out of run_local."""
        if cause and name not in self._stops:
            self._stops |= {name}
            self.adapter.engine.stop_or_warn(name, cause, self.settings)
            self.adapter.engine.raise_if_stopped()

    def _count_updates(self, step: Call, adapter: OptimizerAdapter) -> object:
        """It must happen twice in a row, since a right script may leave the call out in a warm-up, or now and then."""
        count, self._updates = self._updates, 0
        if count > 1 and self._had_several_updates:
            self._stop("two-counts", _SEVERAL_UPDATES.format(count=count))
        if count:
            self._had_several_updates = count > 1
        return step.proceed()

    def _see_verdict(self, step: Step) -> None:
        if step.skipped or step.norm_is_bad:
            return
        loop = self.adapter.training_loop
        if loop and loop.backwards and not loop.is_trainer:
            self._updates += 1

    def _check_bounds(self, step: Step) -> None:
        bounds, self._bounds = self._bounds, []
        if (bounds or self._all_ranks_clip) and step.norm_is_shared and not step.norm_is_bad:
            bounds = [each for each in bounds if each.order < 2 or (step.norms()[1] or 0) > _ROUNDING * each.limit]
            if bounds and self._all_ranks_clip is None:  # One rank may clip alone, so they first meet in the store.
                with rendezvous.join_round(parallel.rank_count(self.adapter.engine), "clip") as all_have:
                    self._all_ranks_clip = all_have("")
            if self._all_ranks_clip:
                cause = self.run_collective(lambda: self._find_excess(step, bounds))
                self._all_ranks_clip = not cause  # It is said once.
                self._stop("ignored-clipping", cause)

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
            own.append(factor * bound.join(norms))
        asked, sizes = zip(*self.exchange(parallel.gather_everywhere, ([each[:2] for each in bounds], own)))
        are_disjoint = self.adapter.shards_gradients and not self.run.tensor_parallel
        for bound, *norms in zip(bounds, *sizes) if all(each == asked[0] for each in asked) else ():
            if (size := bound.join(norms) if are_disjoint else max(norms)) > _ROUNDING * bound.limit:
                what = "the largest element" if bound.order == math.inf else f"a {bound.order:g}-norm"
                return _EXCEEDED.format(what=what, limit=bound.limit, size=size)
        return None

    def _around_clipping(self, clip: ScriptClip, adapter: OptimizerAdapter) -> object:
        self._stop("ignored-clipping", self.run_local(self._see_clipping, clip))
        return clip.proceed()

    def _see_clipping(self, clip: ScriptClip) -> str | None:
        """Returns the cause of a stop, if the update is already made and the limit would have acted."""
        adapter, limit = self.adapter, clip.limit
        if not clip.is_in_vain or adapter.has_own_clipping:
            return None
        step, last, loop = adapter.step, adapter.history.last, adapter.training_loop
        applied = last.grad_norm_post_clip if last and not last.skipped and not step.backwards else None
        is_measured, masters = bool(step.backwards) and adapter.can_start_clipping, clip.masters
        is_binding = adapter.engine.at_boundary or (not clip.is_2_norm and self._other_limit == math.inf)
        if is_measured and not clip.is_like_deepspeeds and is_binding and clip.order > 0:
            behind = [it.param for it in adapter.master_slices if id(it.master) in masters] if masters else []
            params = adapter.parameters() if clip.covers_all else [*clip.params, *behind]
            self._bounds.append(Bound(limit, clip.order, set(map(id, params))))
            self._has_had_bound = True
        if not (clip.is_2_norm and adapter.can_start_clipping):
            self._is_measured = is_measured
            self._ignore(limit)
        elif clip.is_like_deepspeeds:
            self._applied_limit = min(self._applied_limit, limit)
            stays_late = loop and (loop.updates_wait or (loop.is_trainer and not loop.in_micro_batch))
            if stays_late and applied is not None and applied > _ROUNDING * limit:
                return _LATE.format(limit=limit, norm=applied)
        elif not step.backwards:
            return self._judge_part(limit, applied)
        return None

    def _ignore(self, limit: float) -> None:
        if limit < self._ignored_limit:
            self._ignored_limit = limit
            self.renew_hooks()

    @property
    def _other_limit(self) -> float:
        return min(self.adapter.clip_limit or math.inf, self._applied_limit)

    def _judge_part(self, limit: float, norm: float | None) -> str | None:
        """The norm of a part is at most that of all, so the call cannot have acted unless that exceeds its limit."""
        if norm is None or not norm > _ROUNDING * limit:
            return None
        if self._other_limit == math.inf:
            return _PARTIAL.format(limit=limit, norm=norm)
        self._warn_of_other_limit(limit)
        return None

    def _judge_clipping(self, step: Call) -> None:
        if self._other_limit == math.inf and self.adapter.engine.at_boundary and not self._has_had_bound:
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


class BareBackward(Callback):
    """Looks at the first step for a loss.backward() that bypasses the engine and gives a wrong gradient.

    If such a loop accumulates, each later loss is followed too, but only as far as the forward's outputs.
    """

    subject = "The check of a bare loss.backward()"
    _divides_bare_loss = False

    def outer_hooks(self) -> Hooks:
        hooks = [
            points.FORWARD.on(self.observing_result(self._mark_outputs)),
            points.OUTPUT_GRADIENT.on(self.observing(self._follow_loss)),
        ]
        if self.adapter.history.last is not None or self.run.pipeline:
            return hooks if self._divides_bare_loss else ()
        return [*hooks, points.ENGINE_STEP.on(self.observing(self._compare_gradients, lambda step: self.renew_hooks()))]

    def _mark_outputs(self, forward: Call, result: object) -> None:
        """DeepSpeed divides the gradient of each tensor that the forward returns."""
        steps = self.adapter.engine.accumulation_steps
        for tensor in tensors_in(result) if steps > 1 else ():
            if tensor.grad_fn is not None:
                metadata, key = graph.metadata_of(tensor.grad_fn), (_DIVISOR, tensor.output_nr)
                metadata[key] = metadata.get(key, 1) * steps

    def _follow_loss(self, output_gradient: Call) -> None:
        engine = self.adapter.engine
        if not any(each.is_in_backward for each in (engine, *engine.others())):
            steps, is_first = engine.accumulation_steps, self.adapter.history.last is None
            self._divides_bare_loss = steps > 1
            if not (is_first or steps > 1):
                return
            divisors = graph.products_to_leaves(graph.losses_of_backward(), _DIVISOR, past_factors=is_first)
            wrong = {leaf for leaf, divisor in divisors if divisor != steps}
            if wrong and not wrong.isdisjoint(self.adapter.parameters()):
                engine.features.add(Feature.BARE_BACKWARD_PAST_OUTPUT)

    def _compare_gradients(self, step: Call) -> None:
        """The script may have reduced them itself. One rank may be here alone, so the ranks meet in the store."""
        adapter, engine = self.adapter, self.adapter.engine
        if adapter.step.backwards or not (engine.reduces_gradients and engine.at_boundary):
            return
        dense = [each.grad for each in adapter.parameters() if each.grad is not None and not parallel.is_expert(each)]
        is_wrong = isinstance(adapter, Bf16Adapter) and not adapter.has_sums  # Its step never reads `.grad`.
        has_own_sums = isinstance(adapter, Bf16Adapter) and adapter.has_sums  # Its hooks fill them, and reduce nothing.
        if has_own_sums:
            held = adapter.editable_gradients(reduced=True)[-len(adapter.parameters()) :]
            dense = [each.values for each in held if not parallel.is_expert(each.param)]
        if dense and (has_own_sums or not adapter.coming_step_is_shared):
            sums = [int(checksum(gradient)) for gradient in dense]
            is_wrong = self._all_ranks_have("gradients") and not self._all_ranks_have(sums)
        if dense and is_wrong:
            engine.features.add(Feature.BARE_BACKWARD)

    def _all_ranks_have(self, subject: object) -> bool:
        with rendezvous.join_round(parallel.data_parallel_size(self.adapter.engine), "step") as all_have:
            return all_have(str(subject))
