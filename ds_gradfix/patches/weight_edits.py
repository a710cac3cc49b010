"""A step copies the master weights over the model's, and so undoes whatever the script has written to those.

torch counts the writes to a tensor, except those through `.data`. So we also compare checksums of the weights, from
after a step and from before the next one's update.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Load
from ..compat.optimizers import master_weights
from ..compat.optimizers.adapter import MasterSlice, OptimizerAdapter
from ..run_info import Family, Role, Symptom
from ..utils.lazy import torch
from ..utils.types import Tensor
from ..utils.word_sums import WordSums
from .patch import EVERY_RELEASE, Affected, Patch


@dataclass
class _Weights:
    add_up: WordSums = field(default_factory=WordSums)
    sums: Tensor | None = None
    gathered_sums: Tensor | None = None
    marks: list[int] = field(default_factory=list)
    left_alone: set[Tensor] = field(default_factory=set)
    has_loaded: bool = False
    # These belong to the step that is under way.
    gathered: dict[Tensor, Tensor] = field(default_factory=dict)
    is_marked: bool = False

    def take_note(self, adapter: OptimizerAdapter) -> None:
        """What a build, a load or a step writes is no edit."""
        self.marks = adapter.weight_marks()
        self.sums = self.add_up(adapter.own_weights())
        self.gathered_sums = self.add_up(gathered.values()) if (gathered := adapter.gathered_weights()) else None

    def have_changed(self, adapter: OptimizerAdapter) -> Tensor:
        changed = self._differ(adapter.own_weights(), self.sums)
        return changed | self.gathered_have_changed() if self.gathered else changed

    def gathered_have_changed(self) -> Tensor:
        return self._differ(self.gathered.values(), self.gathered_sums)

    def _differ(self, tensors: Iterable[Tensor], sums: Tensor | None) -> Tensor:
        now = self.add_up(tensors)
        if self.is_marked or sums is None or now.shape != sums.shape:
            return torch.ones((), dtype=torch.bool, device=now.device)
        return (now != sums).any()


def _follow(
    call: Call, adapter: OptimizerAdapter, pieces: Iterable[MasterSlice], gathered: dict[Tensor, Tensor]
) -> None:
    # A weight also differs from a master weight that the script has set, and the latter must win.
    spared = call.memory(_Weights).left_alone | master_weights.set_by_script(adapter)
    # Mixture-of-Quantization rounds the weights after each step, and counts on the master weights.
    if not adapter.engine.quantizes_after_step:
        followed = (each for each in pieces if each.param not in spared)
        call.acted(master_weights.follow_edits(adapter, followed, gathered))


def _in_memory(adapter: OptimizerAdapter) -> Iterable[MasterSlice]:
    return (piece for piece in adapter.master_slices if not adapter.is_on_disk(piece))


def note_first_weights(built: Call, adapter: OptimizerAdapter) -> object:
    """An embedding with max_norm rewrites the rows of each rank's own batch. Keeping that would desync the ranks."""
    result, weights = built.proceed(), built.memory(_Weights)
    modules = (module for module in adapter.engine.model.modules() if vars(module).get("max_norm") is not None)
    weights.left_alone = {param for module in modules for param in module.parameters(recurse=False)}
    weights.take_note(adapter)
    return result


def forget_edits_if_loaded(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    if load.found_checkpoint(result):
        load.memory(_Weights).has_loaded = True
        load.memory(_Weights).take_note(adapter)
    return result


def keep_edits_in_first_checkpoint(save: Call, adapter: OptimizerAdapter) -> object:
    """Before the first step or load, the master weights hold no extra precision, so following an edit loses nothing.

    Later, only a step shows that an edit is meant to last. At a save, it may be an EMA that is only swapped in.
    """
    weights = save.memory(_Weights)
    if adapter.history.last is None and not weights.has_loaded:
        _follow(save, adapter, _in_memory(adapter), adapter.gathered_weights())
        weights.sums = weights.gathered_sums = None  # The script may undo its edit before the first step.
    return save.proceed()


def look_for_edits(step: Call, adapter: OptimizerAdapter) -> object:
    weights, current = step.memory(_Weights), adapter.step
    weights.gathered, weights.is_marked = adapter.gathered_weights(), adapter.weight_marks() != weights.marks
    current.ask_with_norm(lambda: weights.have_changed(adapter))
    try:
        result = step.proceed()
        if current.skipped or adapter.found_overflow:
            # The step has dropped the gathered copies. Any other edit that takes a scan to find can wait.
            is_dropped = weights.gathered and (
                weights.gathered_have_changed() if current.has_question else current.answer()
            )
            if weights.is_marked or is_dropped:
                _follow(step, adapter, _in_memory(adapter), weights.gathered)
                weights.sums = None
            return result
    finally:
        weights.gathered = {}
    master_weights.set_by_script(adapter, forget=True)
    if weights.is_marked:
        adapter.rejoin_weights()
    weights.take_note(adapter)
    return result


def keep_edits(inner_step: Call, adapter: OptimizerAdapter) -> object:
    """The master weights that are about to be stepped are in memory now, also under NVMe offload."""
    if adapter.step.answer():
        stepped = adapter.learning_rates()
        pieces = (piece for piece in adapter.master_slices if piece.master in stepped)
        _follow(inner_step, adapter, pieces, inner_step.memory(_Weights).gathered)
    return inner_step.proceed()


PATCH = Patch(
    name="weight-edits",
    summary="Weights that are loaded or edited after initialize() are undone by the next step.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "ZeRO, fp16 or bf16, without quantized gathers",  # Their error would look like an edit.
            lambda run: run.family is not Family.PLAIN and not run.quantizes_weights,
            [
                points.BUILT.on(note_first_weights),
                points.LOAD_CHECKPOINT.on(forget_edits_if_loaded),
                points.SAVE_CHECKPOINT.on(keep_edits_in_first_checkpoint),
                points.OPTIMIZER_STEP.on(look_for_edits),
                points.INNER_STEP.on(keep_edits),
            ],
        ),
    ),
    precondition="the script writes to the weights",
    wraps=(Role.PRESERVE_FROZEN, Role.LOAD_WEIGHTS),
    symptoms=(Symptom.EDIT,),
)
