"""Notes the runtime features that show only while a script trains. The plan is then made again with them."""

from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import SetGradient
from ..compat.hooks.loop_calls import NewFullGradient
from ..run_info import Feature
from .base import Callback


class ScriptFeatures(Callback):
    subject = "The check of the script's gradient edits"

    def outer_hooks(self) -> Hooks:
        hooks = [points.SET_GRADIENT.on(self.observing(self._see_edit))]
        if self.run.stage == 2 and self.adapter.engine.is_unmanaged:
            hooks.append(points.SET_FULL_GRADIENT.on(self.observing(self._see_unmanaged_edit)))
        return hooks

    def _see_unmanaged_edit(self, edit: NewFullGradient) -> None:
        if not self.adapter.step.under_way and id(edit.param) in map(id, self.adapter.parameters()):
            self.adapter.engine.features.add(Feature.EARLY_GRADIENT_EDIT)

    def _see_edit(self, edit: SetGradient) -> None:
        engine = self.adapter.engine
        if not engine.step_would_update:
            engine.features.add(Feature.EARLY_GRADIENT_EDIT)
