"""What happened in each step, for `last_step()`, DeepSpeed's monitors and Trainer's logs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..errors import GradfixError
from .state import state_of


@dataclass(frozen=True)
class StepRecord:
    """The norms are inf on a skipped step, and None where the config sets compute_grad_norm to false."""

    step: int  # counts from 1, skipped steps included
    grad_norm_pre_clip: float | None
    grad_norm_post_clip: float | None
    clip_limit: float  # 0 for no clipping
    skipped: bool
    loss_scale: float  # the one that this step's gradients carried


def last_step(engine: Any) -> StepRecord | None:
    """The engine's latest optimizer step, or None before the first."""
    state = state_of(engine)
    if state is None or state.adapter is None:
        raise GradfixError(
            f"This {type(engine).__name__} is not a patched DeepSpeed engine. Call ds_gradfix.apply() before "
            "deepspeed.initialize(), and pass the engine (in Trainer: trainer.model_wrapped). "
            "ds_gradfix.status(engine) says more."
        )
    return state.last_step


def logged_values(engine: Any) -> dict[str, float]:
    state = state_of(engine)
    if state is None or state.last_step is None:
        return {}
    values = {
        "grad_norm_pre_clip": state.last_step.grad_norm_pre_clip,
        "grad_norm_post_clip": state.last_step.grad_norm_post_clip,
        "skipped_steps": engine.skipped_steps,
    }
    return {key: value for key, value in values.items() if value is not None}


def close_logging_window(engine: Any) -> dict[str, float]:
    """For a logger that does not log every step: a spike since its last entry still shows, as a skip does."""
    values, state = logged_values(engine), state_of(engine)
    if state is not None and state.peak_norm is not None:
        values["grad_norm_pre_clip_max"], state.peak_norm = state.peak_norm, None
    return values


def record_step(step: Call, adapter: OptimizerAdapter) -> object:
    result = step.proceed()
    engine = adapter.engine
    state = state_of(engine)
    assert state is not None
    before, after = adapter.norms()
    state.last_step = StepRecord(
        engine.global_steps, before, after, adapter.clip_limit, adapter.skipped, adapter.step_scale
    )
    if before is not None and not adapter.norm_is_bad and not adapter.skipped:
        state.peak_norm = max(before, state.peak_norm or 0.0)
    if engine.monitor.enabled and engine.global_rank == 0:
        values = logged_values(engine).items()
        engine.monitor.write_events([(f"Train/Samples/{key}", value, engine.global_samples) for key, value in values])
    return result
