"""last_step(), last_audit() and layer_norms()."""

from __future__ import annotations

from typing import Any

from ..audit import AuditRecord, Finding
from ..errors import GradfixError
from ..step import History, LayerNorms, StepRecord
from .state import EngineState, state_of

__all__ = ["AuditRecord", "Finding", "LayerNorms", "StepRecord", "last_audit", "last_step", "layer_norms"]


def last_step(engine: Any) -> StepRecord | None:
    """The engine's latest optimizer step, or None before the first."""
    return _history_of(engine).last


def last_audit(engine: Any) -> AuditRecord | None:
    """The engine's latest audit, of a step or of a load, or None before the first. The same on every rank."""
    audit = _patched_state(engine).audit
    return None if audit is None else audit.last


def layer_norms(engine: Any) -> dict[str, LayerNorms] | None:
    """Each parameter's norms in the latest step that `layer_norms_every` measured, or None. The same on every rank."""
    return _history_of(engine).layer_norms


def _history_of(engine: Any) -> History:
    adapter = _patched_state(engine).adapter
    assert adapter is not None
    return adapter.history


def _patched_state(engine: Any) -> EngineState:
    state = state_of(engine)
    if state is None or not state.callbacks:
        raise GradfixError(
            f"This {type(engine).__name__} is not a patched DeepSpeed engine. Call ds_gradfix.apply() before "
            "deepspeed.initialize(), and pass the engine (in Trainer: trainer.model_wrapped). "
            "ds_gradfix.status(engine) says more."
        )
    return state
