"""Finds a script that sets a gradient without managed accumulation. The plan is then made again with that fact."""

from ..compat.hooks import Hooks, points
from ..compat.hooks.loop_calls import NewFullGradient
from ..run_info import Feature
from .base import Callback


class UnmanagedEdit(Callback):
    subject = "The check of the script's gradient edits"

    def outer_hooks(self) -> Hooks:
        is_wanted = self.run.stage == 2 and self.adapter.engine.is_unmanaged
        return [points.SET_FULL_GRADIENT.on(self.observing(self._see_edit))] if is_wanted else ()

    def _see_edit(self, edit: NewFullGradient) -> None:
        if not self.adapter.step.under_way and id(edit.param) in map(id, self.adapter.parameters()):
            self.adapter.engine.features.add(Feature.UNMANAGED_EDIT)
