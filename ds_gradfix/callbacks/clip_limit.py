"""Says which clip limit is in effect, and where it came from."""

from __future__ import annotations

from .. import messages
from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import Load
from ..compat.optimizers.adapter import OptimizerAdapter
from .base import Callback

# This holds the limit that a framework last wrote into a config on the user's behalf, with its source.
_filled_in: dict[float, str] = {}


def note_origin(limit: float, origin: str | None) -> None:
    _filled_in.clear()
    if origin is not None:
        _filled_in[limit] = origin


def describe_limit(adapter: OptimizerAdapter) -> str:
    limit, engine = adapter.clip_limit, adapter.engine
    if limit != engine.configured_clip_limit:
        origin = f"the checkpoint, although the config says {engine.configured_clip_limit:g}"
    elif engine.config_sets_clipping:
        origin = _filled_in.get(limit, "gradient_clipping in the DeepSpeed config")
    else:
        origin = "DeepSpeed's default, as the config has no gradient_clipping"
    return f"clip limit: {f'{limit:g}' if limit > 0 else 'none'}, from {origin}"


class ClipLimit(Callback):
    subject = "The report of the clip limit"

    def outer_hooks(self) -> Hooks:
        return [points.LOAD_CHECKPOINT.on(self.observing_result(self._repeat_after_resume))]

    def _repeat_after_resume(self, load: Load, loaded: object) -> None:
        if Load.found_checkpoint(loaded):
            messages.info(f"Resumed at step {self.adapter.engine.steps_taken}; {describe_limit(self.adapter)}")
