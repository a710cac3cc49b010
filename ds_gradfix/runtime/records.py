"""last_step(), last_audit() and layer_norms()."""

from __future__ import annotations

from typing import Any

from ..audit import AuditRecord, Finding
from ..callbacks.auditor import Audit
from ..errors import GradfixError
from ..step import LayerNorms, StepRecord
from .state import state_of

__all__ = ["AuditRecord", "Finding", "LayerNorms", "StepRecord", "last_audit", "last_step", "layer_norms"]


def last_step(engine: Any) -> StepRecord | None:
    """The engine's latest optimizer step, or None before the first."""
    return _audit_of(engine).adapter.history.last


def last_audit(engine: Any) -> AuditRecord | None:
    """The engine's latest audit, of a step or of a load, or None before the first. The same on every rank."""
    return _audit_of(engine).last


def layer_norms(engine: Any) -> dict[str, LayerNorms] | None:
    """By parameter name, of the latest step that `layer_norms_every` has measured, or None. The same on every rank."""
    return _audit_of(engine).adapter.history.layer_norms


def _audit_of(engine: Any) -> Audit:
    state = state_of(engine)
    if state is None or state.audit is None:
        raise GradfixError(
            f"This {type(engine).__name__} is not a patched DeepSpeed engine. Call ds_gradfix.apply() before "
            "deepspeed.initialize(), and pass the engine (in Trainer: trainer.model_wrapped). "
            "ds_gradfix.status(engine) says more."
        )
    return state.audit
