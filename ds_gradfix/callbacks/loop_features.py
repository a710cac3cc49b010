"""Notes the runtime features of a script's training loop for which the run is stopped."""

from __future__ import annotations

import math

from ..compat import parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.loop_calls import ScriptClip
from ..compat.optimizers.bf16 import Bf16Adapter
from ..run_info import Feature
from ..utils import graph, rendezvous
from ..utils.tensors import checksum
from .base import Callback
from .probe import tensors_in

_DIVISOR = "ds_gradfix_divisor"


class LoopFeatures(Callback):
    subject = "The check of the script's clipping and accumulation"
    _applied_limit = _ignored_limit = math.inf  # These are the lowest that the script has asked for.
    _has_warned = False

    def outer_hooks(self) -> Hooks:
        hooks = [points.SCRIPT_CLIP.on(self.observing(self._see_clipping))]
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

    def _see_clipping(self, clip: ScriptClip) -> None:
        if not clip.is_in_vain or self.adapter.has_own_clipping:
            return
        if clip.is_like_deepspeeds and self.adapter.can_start_clipping:
            self._applied_limit = min(self._applied_limit, clip.limit)
        elif clip.limit < self._ignored_limit:
            self._ignored_limit = clip.limit
            self.renew_hooks()

    def _judge_clipping(self, step: Call) -> None:
        limit = min(self.adapter.clip_limit or math.inf, self._applied_limit)
        if limit == math.inf and self.adapter.engine.at_boundary:
            self.adapter.engine.features.add(Feature.IGNORED_CLIPPING)
        elif self._ignored_limit < limit < math.inf and not self._has_warned:
            self._has_warned = True
            self.warn(
                f"The script's clipping to {self._ignored_limit:g} has no effect. "
                f"DeepSpeed clips the 2-norm of all gradients to {limit:g} instead."
            )


class BareBackward(Callback):
    """Looks at the first step for a loss.backward() that bypasses the engine and gives a wrong gradient."""

    subject = "The check of a bare loss.backward()"

    def outer_hooks(self) -> Hooks:
        if self.adapter.history.last is not None or self.run.pipeline:
            return ()
        return [
            points.FORWARD.on(self.observing_result(self._mark_outputs)),
            points.OUTPUT_GRADIENT.on(self.observing(self._follow_loss)),
            points.ENGINE_STEP.on(self.observing(self._compare_gradients, lambda step: self.renew_hooks())),
        ]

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
            own = set(self.adapter.parameters())
            divisors = graph.products_to_leaves(graph.losses_of_backward(), _DIVISOR)
            if any(leaf in own and divisor != engine.accumulation_steps for leaf, divisor in divisors):
                engine.features.add(Feature.BARE_BACKWARD_PAST_OUTPUT)

    def _compare_gradients(self, step: Call) -> None:
        """The script may have reduced them itself. One rank may be here alone, so the ranks meet in the store."""
        adapter, engine = self.adapter, self.adapter.engine
        if adapter.step.backwards or not (engine.reduces_gradients and engine.at_boundary):
            return
        dense = [each.grad for each in adapter.parameters() if each.grad is not None and not parallel.is_expert(each)]
        is_wrong = isinstance(adapter, Bf16Adapter) and not adapter.has_sums  # Its step never reads `.grad`.
        if dense and not adapter.coming_step_is_shared:
            sums = [int(checksum(gradient)) for gradient in dense]
            is_wrong = self._all_ranks_have("gradients") and not self._all_ranks_have(sums)
        if dense and is_wrong:
            engine.features.add(Feature.BARE_BACKWARD)

    def _all_ranks_have(self, subject: object) -> bool:
        with rendezvous.join_round(parallel.data_parallel_size(self.adapter.engine), "step") as all_have:
            return all_have(str(subject))
