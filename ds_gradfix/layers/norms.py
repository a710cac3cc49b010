"""layer_norms_every: each parameter's norms, from the ranks' own shards."""

from __future__ import annotations

from collections.abc import Mapping

from ..compat import seams
from ..compat.call import Call
from ..compat.seams import Hooks
from ..diagnose.watcher import Watcher
from ..step import LayerNorms, Listener, Phase, Step
from .survey import KINDS, SQUARES, Survey, join, norms_by_name, stepped_slices


class LayerWatcher(Watcher):
    subject = "The measuring of layer norms"
    _survey: Survey | None = None

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.GRADIENTS_FINAL: self._see_gradients, Phase.RECORDED: self._after_step}

    def inner_hooks(self) -> Hooks:
        return [seams.INNER_STEP.on(self.observing(self._before_update, self._after_update))]

    def detach(self) -> None:
        self._survey = None

    def _is_due(self, step: Step) -> bool:
        return step.shared_number > 0 and step.shared_number % self.settings.layer_norms_every == 0

    def _see_gradients(self, step: Step) -> None:
        survey = self._survey = Survey(SQUARES) if self._is_due(step) else None
        if survey is not None:
            self.attempt(lambda: survey.take("gradient", step.gradients(), 1 / step.loss_scale))

    def _before_update(self, call: Call) -> None:
        if self._survey is not None:
            self._survey.before_update(stepped_slices(self.adapter))

    def _after_update(self, call: Call) -> None:
        if self._survey is not None:
            self._survey.after_update()
            self._survey.take_weights(stepped_slices(self.adapter))

    def _after_step(self, step: Step) -> None:
        if self._is_due(step) and (norms := self.meet(lambda: self._join(step))):
            self.attempt(self._publish, norms)
        self._survey = None

    def _publish(self, norms: dict[str, LayerNorms]) -> None:
        self.adapter.engine.write_to_monitors(self.adapter.history.add_layer_norms(norms))

    def _join(self, step: Step) -> dict[str, LayerNorms]:
        adapter, survey = self.adapter, self._survey
        assert survey is not None
        if step.skipped:
            survey.take_weights(piece for piece in adapter.master_slices if not adapter.is_on_disk(piece))
        rows = join(self.exchange, adapter, self.names(), survey, adapter.shards_gradients)
        by_kind = [norms_by_name(rows, kind) for kind in KINDS]
        return {name: LayerNorms(*(norms[name] for norms in by_kind)) for name in by_kind[0]}
