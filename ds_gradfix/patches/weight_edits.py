"""A step copies the master weights over the model's, and so undoes whatever the script has written to those."""

from dataclasses import dataclass, field

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Load
from ..compat.optimizers import master_weights
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Family, Role, Symptom
from ..utils.types import Tensor
from .patch import EVERY_RELEASE, Affected, Patch


@dataclass
class _Writes:
    marks: list[int] = field(default_factory=list)  # These are torch's counts of the writes to each parameter.
    left_alone: set[Tensor] = field(default_factory=set)
    has_loaded: bool = False
    steps_leave_no_mark: bool = False  # Most wrappers write through .data, which torch does not count.


def ignore_own_writes(call: Call, adapter: OptimizerAdapter) -> object:
    """What a build or a step writes is no edit."""
    result = call.proceed()
    call.memory(_Writes).marks = adapter.weight_versions()
    return result


def note_renormalised(built: Call, adapter: OptimizerAdapter) -> object:
    """An embedding with max_norm rewrites the rows of each rank's own batch. Keeping that would desync the ranks."""
    modules = (module for module in adapter.engine.model.modules() if vars(module).get("max_norm") is not None)
    built.memory(_Writes).left_alone = {param for module in modules for param in module.parameters(recurse=False)}
    return ignore_own_writes(built, adapter)


def _follow_edits(call: Call, adapter: OptimizerAdapter, marks: list[int]) -> None:
    writes = call.memory(_Writes)
    if marks != writes.marks and len(marks) == len(writes.marks):  # BAdam replaces the parameters.
        edited = {param for param, now, before in zip(adapter.parameters(), marks, writes.marks) if now != before}
        # A weight also differs from a master weight that the script has set, and the latter must win.
        if master_weights.follow_weights(adapter, edited - writes.left_alone - master_weights.set_by_script(adapter)):
            call.acted()


def forget_edits_if_loaded(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    if load.found_checkpoint(result):
        writes = load.memory(_Writes)
        writes.marks, writes.has_loaded = adapter.weight_versions(), True
    return result


def keep_edits_in_first_checkpoint(save: Call, adapter: OptimizerAdapter) -> object:
    """Before the first step or load, the master weights hold no extra precision, so following an edit loses nothing.

    Later, only a step shows that an edit is meant to last. At a save, it may be an EMA that is only swapped in.
    """
    if adapter.history.last is None and not save.memory(_Writes).has_loaded:
        _follow_edits(save, adapter, adapter.weight_versions())
    return save.proceed()


def keep_edits(step: Call, adapter: OptimizerAdapter) -> object:
    writes, marks = step.memory(_Writes), adapter.weight_versions()
    if marks != writes.marks:
        _follow_edits(step, adapter, marks)
    master_weights.set_by_script(adapter, forget=True)
    if writes.steps_leave_no_mark and marks == writes.marks:
        return step.proceed()  # This saves a second pass over the parameters.
    result = ignore_own_writes(step, adapter)
    writes.steps_leave_no_mark = writes.marks == marks and not (adapter.step.skipped or adapter.found_overflow)
    return result


PATCH = Patch(
    name="weight-edits",
    summary="Weights that are loaded or edited after initialize() are undone by the next step.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "ZeRO, fp16 or bf16, without quantized gathers",  # Their error would look like an edit.
            lambda run: run.family is not Family.PLAIN and not run.quantizes_weights,
            [
                points.BUILT.on(note_renormalised),
                points.LOAD_CHECKPOINT.on(forget_edits_if_loaded),
                points.SAVE_CHECKPOINT.on(keep_edits_in_first_checkpoint),
                points.OPTIMIZER_STEP.on(keep_edits),
            ],
        ),
    ),
    precondition="the script writes to the weights",
    wraps=(Role.PRESERVE_FROZEN, Role.LOAD_WEIGHTS),
    symptoms=(Symptom.EDIT,),
)
