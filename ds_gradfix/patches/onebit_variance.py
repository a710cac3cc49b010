"""Compression gives every coordinate momentum of one size, which is then divided by the root of its frozen variance.

Where that variance is near 0 the step is enormous, and every later step overflows. All ranks hold the same variance,
so they reach the same floor without communicating. benchmarks/onebit_convergence.py tests the two constants.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.optimizers.onebit import OnebitOptimizer, Variance
from ..run_info import HALF_FAMILIES, Family, Harm, Role, Run, Symptom
from .patch import Affected, Patch

FLOOR = 0.01  # This is a fraction of the mean variance.
# The variance starts at 0 and has no bias correction. If it freezes sooner, all of it is too small for any floor.
EARLIEST_FREEZE = 50
_LARGEST_SHORTFALL = 100  # The gradients are then ten times those that the variance was built from.


@dataclass
class _Memory:
    asked_freeze: int | None = None  # It is set if the freeze was postponed.
    checked: list[Variance] = field(default_factory=list)  # This keeps them alive, so their versions stay unique.
    versions: list[tuple[int, int]] = field(default_factory=list)
    told: bool = False

    def has_checked(self, variances: list[Variance]) -> bool:
        return [variance.version for variance in variances] == self.versions


def _postpone_freeze(call: Call, onebit: OnebitOptimizer) -> None:
    if onebit.freeze_step < EARLIEST_FREEZE and not onebit.frozen:
        call.memory(_Memory).asked_freeze, onebit.freeze_step = onebit.freeze_step, EARLIEST_FREEZE
        call.acted()


def _raise_to_floor(variances: list[Variance]) -> int:
    """Returns how many coordinates it raised."""
    means = [float(variance.values.mean()) for variance in variances]
    raised = 0
    for variance, mean in zip(variances, means):
        # A tensor that has had no gradient yet borrows the others' mean.
        # It is rounded to two digits, because different devices may differ in the last bit of a sum.
        floor = float(f"{FLOOR * (mean or sum(means) / len(means)):.2g}")
        low = variance.values < floor
        if variance.mask is not None:
            low &= variance.mask.to(low.device) != 0
        # The floor lifts the mean a little. Without this margin, each resume would lift the floor in turn.
        if (low & (variance.values < floor / 2)).any():
            raised += int(low.sum())
            variance.values.masked_fill_(low, floor)
            if variance.running_copy is not None:
                variance.running_copy.masked_fill_(low & (variance.running_copy < floor), floor)
    return raised


def _keep_floor(step: Call, onebit: OnebitOptimizer, warn: Callable[[str], None]) -> None:
    if not onebit.compressing:
        return
    memory, variances = step.memory(_Memory), onebit.variances()
    if memory.has_checked(variances):
        return
    raised = _raise_to_floor(variances)
    memory.checked, memory.versions = variances, [variance.version for variance in variances]
    step.acted(raised)
    # A run that resumes after the freeze was told at the time.
    is_postponed = memory.asked_freeze is not None and onebit.steps_taken <= onebit.freeze_step
    if (raised or is_postponed) and not memory.told:
        memory.told = True
        warn(_explanation(onebit, memory.asked_freeze, raised, sum(each.values.numel() for each in variances)))


def _explanation(onebit: OnebitOptimizer, asked_freeze: int | None, raised: int, total: int) -> str:
    name = onebit.freeze_setting
    text = f"1-bit compression is on at optimizer step {onebit.steps_taken}."
    if asked_freeze is not None:
        text += f" {name} was moved from {asked_freeze} to {onebit.freeze_step}, to give the variance time to build up."
    if raised:
        text += (
            f" The variance of {raised} of {total} coordinates was raised to {FLOOR:.0%} of the mean, "
            "because compressed steps on them could overflow."
        )
    return (
        f"{text} Choose {onebit.start_setting} so that compression starts after the learning-rate warm-up, "
        "and after rarely used weights, such as embedding rows, have had gradients."
    )


def prepare_freeze(initialize: Call, adapter: OptimizerAdapter) -> object:
    _postpone_freeze(initialize, OnebitOptimizer(adapter))  # A load compares the checkpoint's step with it.
    return initialize.proceed()


def step_on_floored_variance(step: Call, adapter: OptimizerAdapter) -> object:
    onebit = OnebitOptimizer(adapter)
    _postpone_freeze(step, onebit)  # fp32 has no earlier hook point.
    _keep_floor(step, onebit, adapter.engine.warn)  # A checkpoint may have brought a variance without a floor.
    for gradient in onebit.wrongly_taken_for_reduced():  # Otherwise each rank would learn its own variance.
        onebit.average(gradient)
        step.acted()
    with onebit.empty_parameters_hidden() as hidden:  # LAMB divides by each parameter's size.
        step.acted(hidden)
        result = step.proceed()
    _keep_floor(step, onebit, adapter.engine.warn)  # A checkpoint of this very step must have the floor too.
    return result


def rescale_loaded_variance(step: Call, adapter: OptimizerAdapter) -> object:
    """Stock's gradients are too small by the loss scale, and a frozen variance cannot adapt to the repaired ones."""
    onebit = OnebitOptimizer(adapter)
    just_loaded = onebit.compressing and not step.memory(_Memory).has_checked(onebit.variances())
    if just_loaded and (shortfall := float(f"{onebit.variance_shortfall():.2g}")) > _LARGEST_SHORTFALL:
        for variance in onebit.variances():
            variance.values.mul_(shortfall)
            if variance.running_copy is not None:
                variance.running_copy.mul_(shortfall)
        step.acted()
        adapter.engine.warn(
            f"The checkpoint's variance was multiplied by {shortfall:g}, to fit the gradients. It was probably saved "
            "by stock DeepSpeed, which does not scale the loss. "
            "The factor is an estimate from one batch, so watch the loss."
        )
    return step.proceed()


def _compresses(run: Run) -> bool:
    return run.kind.compresses and run.family in (Family.PLAIN, *HALF_FAMILIES)


PATCH = Patch(
    name="onebit-variance",
    summary="After an early freeze, weights with almost no variance take enormous steps, and the loss turns NaN.",
    affects=(
        Affected(
            (">=0.18.3,<=0.19.6",),
            "a 1-bit optimizer in fp16 that resumes from stock's checkpoint",
            lambda run: _compresses(run) and run.precision == "fp16",
            [points.INNER_STEP.on(rescale_loaded_variance)],
            name="unscaled checkpoint",
        ),
        Affected(
            (">=0.12.3,<=0.19.6",),
            "1-bit Adam, 0/1 Adam or 1-bit LAMB",
            _compresses,
            [points.INIT_STATES.on(prepare_freeze), points.INNER_STEP.on(step_on_floored_variance)],
            name="floor",
        ),
    ),
    precondition="compression starts while some weights have had little or no gradient",
    wraps=(Role.PRESERVE_FROZEN,),  # That would take the floor off a frozen parameter again.
    symptoms=(Symptom.LEAP,),
    harm=Harm.RUIN,
)
