"""Notes the traits that show only while a script trains. The plan then names any defect that they bring about."""

from __future__ import annotations

from ..compat import seams, traits
from ..compat.calls import Backward, SetGradient
from ..compat.seams import Hooks
from ..facts import Trait
from .watcher import Watcher


class ScriptTraits(Watcher):
    subject = "The look at the script's first loss"
    _has_seen_loss = False

    def outer_hooks(self) -> Hooks:
        hooks = [seams.SET_GRADIENT.on(self.observing(self._see_edit))]
        return hooks if self._has_seen_loss else [*hooks, seams.BACKWARD.on(self.observing(self._see_loss))]

    def _see_loss(self, backward: Backward) -> None:
        if traits.may_be_tiled():
            self.adapter.engine.traits.update(traits.of_loss(backward.loss))
        self._has_seen_loss = True
        self.renew_hooks()

    def _see_edit(self, edit: SetGradient) -> None:
        engine = self.adapter.engine
        if edit.is_local:
            engine.traits.add(Trait.LOCAL_GRADIENT_EDIT)
        if not engine.at_boundary:
            engine.traits.add(Trait.EARLY_GRADIENT_EDIT)
