"""Notes the runtime features that show only while a script trains. The plan is then made again with them."""

from ..compat import features
from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import Backward, SetGradient
from ..run_info import Feature
from .base import Callback


class ScriptFeatures(Callback):
    subject = "The check of the script's loss and gradient edits"
    _has_seen_loss = False

    def outer_hooks(self) -> Hooks:
        hooks = [points.SET_GRADIENT.on(self.observing(self._see_edit))]
        return hooks if self._has_seen_loss else [*hooks, points.BACKWARD.on(self.observing(self._see_loss))]

    def _see_loss(self, backward: Backward) -> None:
        if features.may_be_tiled():
            self.adapter.engine.features.update(features.of_loss(backward.loss))
        self._has_seen_loss = True
        self.renew_hooks()

    def _see_edit(self, edit: SetGradient) -> None:
        engine = self.adapter.engine
        if not engine.at_boundary:
            engine.features.add(Feature.EARLY_GRADIENT_EDIT)
