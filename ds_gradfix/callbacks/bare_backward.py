"""Finds a loss.backward() that bypasses the engine, where that gives a wrong gradient."""

from __future__ import annotations

from ..compat import parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.optimizers.bf16 import Bf16Adapter
from ..run_info import Feature
from ..utils import graph, rendezvous
from ..utils.tensors import checksum
from .base import Callback
from .probe import tensors_in

_DIVISOR = "ds_gradfix_divisor"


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
        # BF16_Optimizer's step reads only its own sums, never `.grad`. Its hooks may fill them, but reduce nothing.
        is_wrong = isinstance(adapter, Bf16Adapter) and not adapter.has_sums
        has_own_sums = isinstance(adapter, Bf16Adapter) and adapter.has_sums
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
