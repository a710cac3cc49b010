"""Notes the runtime features that show only while a script trains. The plan is then made again with them."""

from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import SetGradient
from ..run_info import Feature
from .base import Callback


class ScriptFeatures(Callback):
    subject = "The check of the script's gradient edits"

    def outer_hooks(self) -> Hooks:
        return [points.SET_GRADIENT.on(self.observing(self._see_edit))]

    def _see_edit(self, edit: SetGradient) -> None:
        engine = self.adapter.engine
        if not engine.at_boundary:
            engine.features.add(Feature.EARLY_GRADIENT_EDIT)
