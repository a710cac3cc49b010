"""accelerator.backward() also takes the step, before the script can clip, or add a second backward.

The first update waits until the script asks for it or goes on. Later ones wait only if the script has shown a need.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..compat import parallel, waiting_updates
from ..compat.hooks import Call, points, process
from ..compat.hooks.loop_calls import ScriptClip, ZeroGrad
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Family, Role, Run, Symptom
from ..utils.introspection import names_in_callers
from ..utils.lazy import accelerator
from ..utils.poll import Poll
from .patch import EVERY_RELEASE, Affected, Patch


class _Script:
    needs_wait = False  # This is the same on every rank.
    has_clipped = False  # This rank has, since the last poll. It may be alone, as when it logs the norm.
    poll: Poll | None = None


def put_update_off(backward: Call, adapter: OptimizerAdapter) -> object:
    script, loop = backward.memory(_Script), adapter.training_loop
    assert loop is not None
    script.needs_wait |= loop.in_micro_batch and loop.backwards > 1
    backward.acted(loop.waiting_update is not None)
    loop.updates_wait = script.needs_wait
    if loop.waiting_update:
        waiting_updates.vote()
    is_first = adapter.history.last is None and (loop.is_trainer or _may_clip())
    may_wait = script.needs_wait or is_first or script.has_clipped
    if not may_wait or (loop.is_trainer and not loop.in_micro_batch):
        return backward.proceed()
    steps: list[Callable[[], object]] = []
    with adapter.engine.step_handed_to(steps.append), waiting_updates.unwatched():
        result = backward.proceed()
    loop.updates_wait = script.needs_wait  # The poll in this backward may have changed it.
    for step in steps:
        if script.needs_wait or is_first:
            loop.put_off(step, adapter.engine)
        else:
            step()
    return result


def poll_for_clipping(backward: Call, adapter: OptimizerAdapter) -> object:
    """The last backward of a step brings the ranks together, so they learn there whether all have clipped."""
    script = backward.memory(_Script)
    if script.needs_wait or not adapter.engine.at_boundary:
        return backward.proceed()
    script.poll = script.poll or Poll("clip", range(parallel.rank_count(adapter.engine)))
    script.poll.vote(script.has_clipped)
    result = backward.proceed()
    if script.has_clipped:  # NCCL's reduction does not hold the host until the other ranks have voted.
        accelerator().synchronize()
    script.needs_wait, script.has_clipped = script.poll.is_unanimous(), False
    return result


def _may_clip() -> bool:
    """Code that names no clip may be done with this backward, and read the weights next."""
    return any("clip" in name for name in names_in_callers(with_locals=True))


def update_before_gathering(enter: Call, block: Any) -> object:
    """ZeRO-3 cannot lend its parameters out between a backward and its step."""
    if block.enabled:
        waiting_updates.take_all_if_watched()
    return enter.proceed()


def keep_update_out(forward: Call, adapter: OptimizerAdapter) -> object:
    """An update must not come in the middle of a forward. Only under ZeRO-3 are all ranks sure to run this one."""
    if not (adapter.training_loop and adapter.training_loop.waiting_update):
        return forward.proceed()
    if adapter.family is Family.ZERO3:
        waiting_updates.vote()
    with waiting_updates.unwatched():
        return forward.proceed()


def note_clipping(clip: ScriptClip, adapter: OptimizerAdapter) -> object:
    """Many scripts repeat the config's limit, and their later steps are then as on stock."""
    if clip.is_in_vain and not (clip.limit == adapter.clip_limit and clip.is_like_deepspeeds):
        clip.memory(_Script).has_clipped = True
    loop = adapter.training_loop
    if not (loop and loop.waiting_update):
        return clip.proceed()
    settles_limit = clip.is_in_vain and clip.is_like_deepspeeds
    clip.leave_out_engine()  # Stock has no gradients by now, and these may still carry the loss scale.
    result = None if clip.is_by_value and not clip.params else clip.proceed()
    if settles_limit:  # The script may never call optimizer.step().
        loop.take_update()
    return result


def update_before_reading(read_norm: Call, adapter: OptimizerAdapter) -> object:
    """accelerator.clip_grad_norm_ comes here too, for the norm that it returns."""
    assert adapter.training_loop is not None
    adapter.training_loop.take_update()
    return read_norm.proceed()


def update_before_clearing(zero_grad: ZeroGrad, adapter: OptimizerAdapter) -> object:
    if adapter.training_loop and adapter.training_loop.waiting_update and zero_grad.is_for_engine:
        adapter.training_loop.take_update()
    return zero_grad.proceed()


def _has_own_step(run: Run) -> bool:
    return run.framework is not None and (run.framework.own_step or not run.framework.is_trainer)


PATCH = Patch(
    name="early-update",
    summary="accelerate updates the weights before the script's clipping, or before its second backward.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "an accelerate loop, or a Trainer with its own training_step",
            _has_own_step,
            [
                points.LOOP_BACKWARD.on(put_update_off),
                points.BACKWARD.on(poll_for_clipping),
                points.FORWARD.on(keep_update_out),
                points.SCRIPT_CLIP.on(note_clipping),
                points.READ_NORM.on(update_before_reading),
                points.ZERO_GRAD.on(update_before_clearing),
                points.TORCH_ZERO_GRAD.on(update_before_clearing),
            ],
            libraries=("accelerate",),
        ),
    ),
    precondition="the script clips, or calls accelerator.backward() twice for one micro-batch",
    process_hooks=(process.ENTER_GATHER.on(update_before_gathering),),
    provides=(Role.DEFER_UPDATE,),
    symptoms=(Symptom.STEPS, Symptom.SCRIPTS_LIMIT),
)
