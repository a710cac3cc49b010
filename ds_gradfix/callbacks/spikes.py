"""Explains a spike of the gradient norm, which clipping would hide."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .. import messages
from ..compat import parallel
from ..compat.checkpoints import save_load
from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import Load, Save
from ..compat.optimizers.adapter import OptimizerAdapter
from ..fingerprint.parameter_stats import SQUARES, ParameterStats, join, norms_by_name
from ..run_info import Run
from ..settings import Settings
from ..step import Incident, Listener, Phase, Step
from ..step.recent import FEWEST, RecentNorms, spike_size
from ..terminal import NEXT_LINE, inert
from ..utils.side_files import read_beside, write_beside
from .base import Callback, is_worth_reporting
from .capture import capture
from .losses import StepLosses, largest_loss, name_outstanding_loss

FILE = "ds_gradfix_norms.json"
_MOST_NAMED, _ENOUGH_SHARE = 3, 0.9  # Parameters are named until they hold this share of the squared norm.


class Spikes(Callback):
    """Warns of spikes. It also carries the recent norms across a save and a load.

    An explanation takes collectives, so all ranks must hold the same recent norms. A load on only some ranks therefore
    leaves them as they are.
    """

    subject = "The explanation of spikes"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._stats = ParameterStats(SQUARES)
        self._counts: Counter[bool] = Counter()  # Spikes are counted by whether the ranks share the norm.
        self._saved: RecentNorms | None = None  # The first rank has read these beside a checkpoint.
        self._awaits_saved = self._to_explain = self._told_of_no_skips = False

    def listeners(self) -> Mapping[Phase, Listener]:
        return {
            Phase.NORM_KNOWN: self._before_verdict,
            Phase.VERDICT: self._after_verdict,
            Phase.RECORDED: self._after_step,
        }

    def outer_hooks(self) -> Hooks:
        return [
            points.LOAD_CHECKPOINT.on(self._around_load),
            points.SAVE_CHECKPOINT.on(self.observing_result(self._save_norms)),
        ]

    def _before_verdict(self, step: Step) -> None:
        """The first step after a load broadcasts the saved norms, since only the first rank may see that file."""
        if self._awaits_saved and step.shared_number:
            self._awaits_saved, own = False, self._saved.to_dict() if self._saved else None
            if (saved := self.run_collective(lambda: self.exchange(parallel.from_first_rank, own))) is not None:
                self.adapter.history.recent = RecentNorms(**saved)
                step.typical_norm = self.adapter.history.recent.typical
            self._saved = None

    def _after_verdict(self, step: Step) -> None:
        is_spike = bool(spike_size(step.norms()[0], step.typical_norm, step.clip_limit, step.skip_reason))
        self._counts[step.norm_is_shared] += is_spike
        self._to_explain = is_spike and is_worth_reporting(self._counts[step.norm_is_shared])
        if self._to_explain and step.norm_is_shared:
            self._stats = ParameterStats(SQUARES)
            self.run_local(lambda: self._stats.take("gradient", step.gradients(), 1 / step.loss_scale))

    def _after_step(self, step: Step) -> None:
        if self._to_explain:
            # Where the ranks' norms may differ, the others may have seen no spike, and would miss the collectives.
            details = self.run_collective(lambda: self._explain(step)) if step.norm_is_shared else None
            self.warn(NEXT_LINE.join(filter(None, [self._headline(step), *(details or ()), self._outcome(step)])))
        can_skip = step.norm_is_shared and self.adapter.has_rules and step.scaled_norm is not None
        if self.settings.skip_spikes and not (can_skip or self.settings.observe or self._told_of_no_skips):
            self._told_of_no_skips = True
            self.warn("skip_spikes is off: it needs nonfinite-skip, and a norm that is the same on all ranks.")

    def _headline(self, step: Step) -> str:
        total = sum(self._counts.values())
        count = f" ({total} so far)" if total > 1 else ""
        return (
            f"Spike in step {step.number}{count}: the gradient norm is {step.norms()[0]:.4g}, "
            f"{step.times_typical:,.0f} times the recent {step.typical_norm:.3g}."
        )

    def _outcome(self, step: Step) -> str:
        if step.skipped:
            return "The step was skipped on all ranks."
        applied = f"clipped to {step.clip_limit:g} and applied" if step.clip_limit else "applied in full"
        return f"It was {applied}."

    def _explain(self, step: Step) -> list[str]:
        adapter = self.adapter
        rows = join(self.exchange, adapter, self.names(), self._stats, adapter.shards_gradients)
        own = parallel.own_rank(), self.sibling(StepLosses).read()
        losses = dict(self.exchange(parallel.gather_everywhere, own))
        (rank, micro_batch), text = largest_loss(losses), self._headline(step)
        saved = capture(self, Incident(step.number, "spike", rank, micro_batch=micro_batch, text=text))
        return [name_outstanding_loss(losses), _name_largest_parts(norms_by_name(rows, "gradient")), saved]

    def _save_norms(self, save: Save, result: object) -> None:
        if messages.is_first_rank():
            recent = self._saved or self.adapter.history.recent
            write_beside(save_load.folder_of_save(save, self.adapter.engine) / FILE, recent.to_dict())

    def _around_load(self, load: Load, adapter: OptimizerAdapter) -> object:
        """The norms from before a load say nothing of the steps after it."""
        result = load.proceed()
        if adapter.ranks_are_together:
            adapter.history.recent, self._awaits_saved = RecentNorms(), True
            self._saved = self.run_local(self._load_norms, load, result)
        return result

    def _load_norms(self, load: Load, result: object) -> RecentNorms | None:
        folder = save_load.folder_of_load(load, result)
        goes_on = not load.module_only and (load.with_optimizer or self.settings.skip_spikes)
        if folder is None or not (goes_on and messages.is_first_rank()):
            return None
        return read_beside(folder / FILE, _checked_norms, f"so no spike is seen in the next {FEWEST} steps")


def _checked_norms(content: dict[str, Any]) -> RecentNorms:
    recent = RecentNorms(content["norms"], content["spikes"])
    norms, spikes = (recent.to_dict()[key] for key in ("norms", "spikes"))
    if not all(0 < each < math.inf for each in (*norms, *filter(None, spikes))):
        raise ValueError("its norms are not positive numbers")
    return recent


def _name_largest_parts(norms: Mapping[str, float]) -> str:
    total, named, covered = sum(norm**2 for norm in norms.values()), [], 0.0
    if not 0 < total < math.inf:
        return ""
    for name in sorted(norms, key=norms.__getitem__, reverse=True)[:_MOST_NAMED]:
        if covered < _ENOUGH_SHARE:
            covered += (share := norms[name] ** 2 / total)
            named.append(f"{inert(name)} ({share:.0%})")
    return f"Its largest parts are in {', '.join(named)}."
