"""Outside fp16, DeepSpeed applies a NaN gradient, and its norm hides that by turning NaN into -1 and squaring it.

The verdict comes from the norm that the step computes anyway, which is the same on every rank.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..compat.adapter import OptimizerAdapter
from ..compat.bf16 import Bf16Adapter
from ..compat.call import Call, Hooks
from ..compat.half import HalfAdapter
from ..compat.plain import PlainAdapter
from ..compat.seams import Seam
from ..compat.zero import ZeroAdapter
from ..facts import HALF_FAMILIES, ZERO_FAMILIES, Family, Run
from .patch import EVERY_RELEASE, Patch

# BF16_Optimizer asserts that the norm is above 0. This passes, and clips nothing.
_NEARLY_ZERO = 1e-30


class _BadStep(Exception):
    """Leaves a step that has no skipping branch after its norm, before it has changed anything."""


@dataclass
class _Scan:
    done: bool = False


def watch_step(step: Call, optimizer: OptimizerAdapter) -> object:
    optimizer.skipped = False  # outside fp16, DeepSpeed never clears it
    try:
        return step.proceed()
    finally:
        if optimizer.skipped:
            step.acted()


# ZeRO updates the loss scale just before its own skipping branch, so the verdict goes in there.


def scan_only_if_needed(scan: Call, optimizer: ZeroAdapter) -> object:
    if optimizer.stepping:
        if optimizer.norm_sees_every_gradient:
            optimizer.pass_overflow_flag_to_norm()
            return optimizer.norm_takes_much_memory and optimizer.scan_in_chunks()
        scan.memory(_Scan).done = True
    # With False, stage 1 of some releases keeps each rank's answer to itself, and the job hangs.
    scan.replace("partition_gradients", True)
    return scan.proceed()


def judge_zero_step(update_scale: Call, optimizer: ZeroAdapter) -> object:
    if optimizer.stepping:
        scan = update_scale.memory(_Scan)
        if not (optimizer.norm_sees_every_gradient or scan.done or optimizer.skipped):
            optimizer.skipped = optimizer.scan_for_overflow()
        scan.done = False
        if not optimizer.skipped:
            optimizer.measure_norm()
            optimizer.skipped = optimizer.norm_is_bad
        update_scale.first = optimizer.skipped
    return update_scale.proceed()


# The other wrappers are left from inside their norm.


def abandon_bad_step(step: Call, optimizer: HalfAdapter | Bf16Adapter) -> object:
    try:
        return watch_step(step, optimizer)
    except _BadStep:
        optimizer.note_culprits()
        optimizer.abandon_step()
        return True


def leave_if(bad: bool, optimizer: OptimizerAdapter) -> None:
    if bad:
        optimizer.skipped = True
        raise _BadStep


def judge_half_norm(measure: Call, optimizer: HalfAdapter) -> object:
    norm = measure.proceed()
    leave_if(optimizer.step_is_bad(), optimizer)
    return norm


def judge_dense_bf16_norm(measure: Call, optimizer: Bf16Adapter) -> object:
    return judge_bf16_norm(measure, optimizer) if optimizer.norm_seam is Seam.BF16_DENSE_NORM else measure.proceed()


def judge_bf16_norm(measure: Call, optimizer: Bf16Adapter) -> object:
    norm = measure.proceed()
    # Without these two, one rank may see a bad norm alone, and leave the others waiting for it.
    norms_agree = not {"bf16-norm-ranks", "unreduced-gradients"}.intersection(measure.settings.disable)
    leave_if(optimizer.step_is_bad(norms_agree), optimizer)
    return norm if optimizer.scaled_norm else _NEARLY_ZERO


# Without a wrapper, the user's optimizer is simply not called.


def watch_plain_step(step: Call, optimizer: PlainAdapter) -> object:
    optimizer.skipped = False
    if not optimizer.clipping_gives_norm:
        optimizer.measure_norm()
        optimizer.skipped = optimizer.norm_is_bad
    result = step.proceed()
    if optimizer.skipped:
        step.acted()
    return result


def judge_plain_clip(clip: Call, optimizer: PlainAdapter) -> object:
    norm = clip.proceed()
    optimizer.skipped = optimizer.norm_is_bad
    return norm


def step_unless_skipped(step: Call, optimizer: PlainAdapter) -> object:
    return None if optimizer.skipped else step.proceed()


def hooks_for(run: Run) -> Hooks:
    if run.family in ZERO_FAMILIES:
        return {
            Seam.OPTIMIZER_STEP: watch_step,
            Seam.OVERFLOW_SCAN: scan_only_if_needed,
            Seam.UPDATE_SCALE: judge_zero_step,
        }
    if run.family in HALF_FAMILIES:
        return {Seam.OPTIMIZER_STEP: abandon_bad_step, Seam.HALF_NORM: judge_half_norm}
    if run.family is Family.BF16:
        return {
            Seam.OPTIMIZER_STEP: abandon_bad_step,
            Seam.BF16_DENSE_NORM: judge_dense_bf16_norm,
            Seam.BF16_MOE_NORM: judge_bf16_norm,
        }
    return {Seam.MODEL_STEP: watch_plain_step, Seam.PLAIN_CLIP: judge_plain_clip, Seam.INNER_STEP: step_unless_skipped}


PATCH = Patch(
    name="nonfinite-skip",
    summary="A NaN or inf gradient on one rank is applied, and ends up in every weight.",
    releases=EVERY_RELEASE,
    trigger="every run",
    needed=lambda run: True,
    hooks=hooks_for,
    occasion="a gradient is not finite",
)
