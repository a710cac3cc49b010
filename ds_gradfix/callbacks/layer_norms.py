"""Measures each parameter's norms from the ranks' own shards, in every `layer_norms_every`-th step."""

from __future__ import annotations

from collections.abc import Mapping

from ..compat.hooks import Call, Hooks, points
from ..fingerprint.parameter_stats import KINDS, SQUARES, ParameterStats, join, norms_by_name, stepped_slices
from ..settings import Settings
from ..step import LayerNorms, Listener, Phase, Step
from .base import Callback


class LayerNormsCallback(Callback):
    subject = "The measuring of layer norms"
    _stats: ParameterStats | None = None

    @staticmethod
    def is_wanted(settings: Settings) -> bool:
        return settings.layer_norms_every > 0

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.GRADIENTS_FINAL: self._see_gradients, Phase.RECORDED: self._after_step}

    def inner_hooks(self) -> Hooks:
        return [points.INNER_STEP.on(self.observing(self._before_update, self._after_update))]

    def detach(self) -> None:
        self._stats = None

    def _is_due(self, step: Step) -> bool:
        return step.shared_number > 0 and step.shared_number % self.settings.layer_norms_every == 0

    def _see_gradients(self, step: Step) -> None:
        stats = self._stats = ParameterStats(SQUARES) if self._is_due(step) else None
        if stats is not None:
            self.run_local(lambda: stats.take("gradient", step.gradients(), 1 / step.loss_scale))

    def _before_update(self, call: Call) -> None:
        if self._stats is not None:
            self._stats.before_update(stepped_slices(self.adapter))

    def _after_update(self, call: Call) -> None:
        if self._stats is not None:
            self._stats.after_update()
            self._stats.take_weights(stepped_slices(self.adapter))

    def _after_step(self, step: Step) -> None:
        if self._is_due(step) and (norms := self.run_collective(lambda: self._join(step))):
            self.run_local(self._publish, norms)
        self._stats = None

    def _publish(self, norms: dict[str, LayerNorms]) -> None:
        self.adapter.engine.write_to_monitors(self.adapter.history.add_layer_norms(norms))

    def _join(self, step: Step) -> dict[str, LayerNorms]:
        adapter, stats = self.adapter, self._stats
        assert stats is not None
        if step.skipped:
            stats.take_weights(piece for piece in adapter.master_slices if not adapter.is_on_disk(piece))
        rows = join(self.exchange, adapter, self.names(), stats, adapter.shards_gradients)
        by_kind = [norms_by_name(rows, kind) for kind in KINDS]
        return {name: LayerNorms(*(norms[name] for norms in by_kind)) for name in by_kind[0]}
