"""Says which clip limit is in effect, and where it came from."""

from __future__ import annotations

from typing import Any

from .. import messages
from ..compat import engines
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call, Hooks
from ..compat.seams import Seam
from .watcher import Watcher

# What a framework last wrote into a config on the user's behalf: the limit, and its source.
_filled_in: dict[float, str] = {}


def note_origin(limit: float, origin: str | None) -> None:
    _filled_in.clear()
    if origin is not None:
        _filled_in[limit] = origin


def describe_limit(optimizer: OptimizerAdapter) -> str:
    limit, engine = optimizer.clip_limit, optimizer.engine
    if limit != engine.gradient_clipping():
        origin = f"the checkpoint, although the config says {engine.gradient_clipping():g}"
    elif engines.config_sets_clipping(engine):
        origin = _filled_in.get(limit, "gradient_clipping in the DeepSpeed config")
    else:
        origin = "DeepSpeed's default, as the config has no gradient_clipping"
    return f"clip limit: {f'{limit:g}' if limit > 0 else 'none'}, from {origin}"


class ClipLimit(Watcher):
    subject = "The report of the clip limit"

    def outer_hooks(self) -> Hooks:
        return {Seam.LOAD_CHECKPOINT: self._around_load}

    def _around_load(self, load: Call, optimizer: OptimizerAdapter) -> object:
        result = load.proceed()
        self.attempt(self._repeat_after_resume, result)
        return result

    def _repeat_after_resume(self, loaded: Any) -> None:
        if loaded and loaded[0] is not None:  # the path
            messages.info(f"Resumed at step {self.optimizer.engine.global_steps}; {describe_limit(self.optimizer)}")
