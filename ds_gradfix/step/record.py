"""What is kept of a step, for `last_step()`, DeepSpeed's monitors and Trainer's logs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from .layers import LayerNorms, by_block
from .recent import RecentNorms, spike_size
from .step import SkipReason, Step


@dataclass(frozen=True)
class StepRecord:
    """The norms are inf for a non-finite gradient, and None where the config sets compute_grad_norm to false."""

    step: int  # It counts from 1, and includes skipped steps.
    grad_norm_pre_clip: float | None
    grad_norm_post_clip: float | None
    clip_limit: float  # It is 0 without clipping.
    skipped: bool
    loss_scale: float  # This step's gradients carried this scale.
    skip_reason: SkipReason | None = None


@dataclass(frozen=True)
class Incident:
    """A step that was skipped for a NaN or an inf which no falling loss scale explains. What is not known is None."""

    step: int
    verdict: str  # It is "repeats", "transient" or "unknown".
    rank: int | None = None
    host: str | None = None
    micro_batch: int | None = None  # It counts from 1.
    rows: tuple[int, ...] = ()  # These are indices into the batch.
    module: str | None = None  # This is a name from named_modules().
    text: str = ""


class History:
    """Holds one engine's latest records, and what its loggers have not been given yet."""

    def __init__(self) -> None:
        self.last: StepRecord | None = None
        self.incident: Incident | None = None
        self.recent = RecentNorms()
        self.layer_norms: dict[str, LayerNorms] | None = None
        self._unlogged_layers: dict[str, float] = {}
        self.uncharted: dict[str, float] = {}  # Only some steps have these values, and they belong at that step.
        self.repairs: dict[str, float] = {}  # It counts the steps that each patch has changed, under its logged key.
        self.skips: Counter[str] = Counter()  # They are counted by reason.
        self._skipped_steps = self.spikes = 0
        self._peak_norm: float | None = None  # This is the largest finite norm since a logger last asked.

    def add(self, step: Step, skipped_steps: int) -> None:
        before, after = step.norms()
        self.last = StepRecord(
            step.number, before, after, step.clip_limit, step.skipped, step.loss_scale, step.skip_reason
        )
        self._skipped_steps = skipped_steps
        self.spikes += bool(spike_size(before, step.typical_norm, step.clip_limit, step.skip_reason))
        if step.skip_reason is not None:
            self.skips[step.skip_reason] += 1
        if before is not None and not step.norm_is_bad:
            self._peak_norm = max(before, self._peak_norm or 0.0)
            if step.shared_number:  # The ranks must agree on what is a spike.
                self.recent.add(before, step.clip_limit, step.skipped)

    def add_layer_norms(self, norms: dict[str, LayerNorms]) -> dict[str, float]:
        """Returns the values to log."""
        self.layer_norms, self._unlogged_layers = norms, by_block(norms)
        self.uncharted.update(self._unlogged_layers)
        return self._unlogged_layers

    def add_repairs(self, patches: Iterable[str]) -> dict[str, float]:
        """Returns the values to log."""
        counts = {key: self.repairs.get(key, 0) + 1 for key in (f"repairs/{name}" for name in patches)}
        self.uncharted.update({key: count for key, count in counts.items() if count == 1})
        self.repairs.update(counts)
        return counts

    def take_uncharted(self) -> dict[str, float]:
        values, self.uncharted = self.uncharted, {}
        return values

    def logged_values(self) -> dict[str, float]:
        if self.last is None:
            return {}
        values = {
            "grad_norm_pre_clip": self.last.grad_norm_pre_clip,
            "grad_norm_post_clip": self.last.grad_norm_post_clip,
            "skipped_steps": self._skipped_steps,
            "spikes": self.spikes,
        }
        return {key: value for key, value in values.items() if value is not None}

    def finite_values(self) -> dict[str, float]:
        """These are for logs that end up as JSON, which has no infinity."""
        return {key: value for key, value in self.logged_values().items() if math.isfinite(value)}

    def close_logging_window(self) -> dict[str, float]:
        """Returns the values for a logger that leaves steps out, so that a spike since its last entry still shows."""
        values = self.finite_values()
        if self._peak_norm is not None:
            values["grad_norm_pre_clip_max"], self._peak_norm = self._peak_norm, None
        return values

    def take_layers(self) -> dict[str, float]:
        """Returns the blocks' latest norms once, for a logger that has no use for their step."""
        layers, self._unlogged_layers = self._unlogged_layers, {}
        return layers
