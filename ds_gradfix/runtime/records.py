"""last_step()."""

from __future__ import annotations

from typing import Any

from ..errors import GradfixError
from ..step import StepRecord
from .state import adapter_of

__all__ = ["StepRecord", "last_step"]


def last_step(engine: Any) -> StepRecord | None:
    """The engine's latest optimizer step, or None before the first."""
    adapter = adapter_of(engine)
    if adapter is None:
        raise GradfixError(
            f"This {type(engine).__name__} is not a patched DeepSpeed engine. Call ds_gradfix.apply() before "
            "deepspeed.initialize(), and pass the engine (in Trainer: trainer.model_wrapped). "
            "ds_gradfix.status(engine) says more."
        )
    return adapter.history.last
