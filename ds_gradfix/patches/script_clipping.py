"""A script's clip_grad_norm_ finds no gradients under ZeRO, and accelerate's ignores its limit under DeepSpeed.

We note the limit, and have DeepSpeed's own clipping apply it in the coming step.
"""

from __future__ import annotations

import math
from functools import partial

from ..compat import parallel
from ..compat.hooks import Call, points
from ..compat.hooks.loop_calls import ScriptClip
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Feature, Role, Symptom
from ..step import Phase, Step
from .patch import EVERY_RELEASE, Affected, Patch

_LEAST_LIMIT = 1e-3  # A limit that would be below this for the true gradient cannot include the loss scale.


class _Asked:
    step: Step | None = None  # The limit holds for this step alone.
    backwards = 0  # A later backward or write adds what the script has not meant to clip.
    limit = math.inf
    ignores_scale = False

    def holds(self, adapter: OptimizerAdapter) -> bool:
        return self.step is adapter.step and self.backwards == adapter.step.backwards

    def withdraw(self, adapter: OptimizerAdapter) -> None:
        """IgnoredClipping can check only final gradients. One rank may set one alone, and all must clip alike."""
        if self.holds(adapter) and adapter.engine.at_boundary and parallel.all_ranks_are_here(adapter.engine, "write"):
            self.step = None


def _clips_scaled_gradients(clip: ScriptClip, adapter: OptimizerAdapter) -> bool:
    """Without ZeRO, the call finds fp16's scaled gradients. A script may have multiplied its limit by the scale."""
    asked = clip.memory(_Asked)
    if adapter.partitioned or adapter.training_loop or not adapter.scales_loss or clip.limit == math.inf:
        return False
    asked.ignores_scale |= clip.limit < _LEAST_LIMIT * adapter.loss_scale
    return asked.ignores_scale


def _users_limit(adapter: OptimizerAdapter) -> float:
    """A limit that DeepSpeed or accelerate has filled in gives way to the script's."""
    engine, loop, limit = adapter.engine, adapter.training_loop, adapter.clip_limit
    is_default = not engine.config_sets_clipping or (loop is not None and loop.clip_limit_is_auto)
    return math.inf if limit <= 0 or (is_default and limit == engine.launch_clipping) else limit


def note_limit(clip: ScriptClip, adapter: OptimizerAdapter) -> object:
    if not (adapter.step.backwards and adapter.step.phase is Phase.BACKWARD and adapter.can_start_clipping):
        return clip.proceed()
    is_scaled = _clips_scaled_gradients(clip, adapter)
    if (is_scaled or clip.is_in_vain) and clip.is_like_deepspeeds:
        asked = clip.memory(_Asked)
        earlier = asked.limit if asked.holds(adapter) else _users_limit(adapter)
        asked.step, asked.backwards, asked.limit = adapter.step, adapter.step.backwards, min(earlier, clip.limit)
        if asked.limit != adapter.clip_limit:
            adapter.step.before_gradient_write.append(partial(asked.withdraw, adapter))
            adapter.engine.features.add(Feature.OWN_CLIP_LIMIT)
            # Early in a step, ZeRO-1 shows one rank's sum so far, with the loss scale.
            # With offload, the master weights have a `.grad`, which would be clipped twice.
            if clip.masters or (adapter.shards_gradients and not adapter.engine.at_boundary):
                clip.leave_out_engine()
        if is_scaled:
            clip.acted()
            clip.leave_out_engine()
    return clip.proceed()


def put_crash_off(clip: ScriptClip, adapter: OptimizerAdapter) -> object:
    """torch fails on an empty list of gradients. The coming step stops the run with an error that names the cause."""
    is_idle = clip.is_by_value and clip.is_in_vain and all(param.grad is None for param in clip.params)
    return None if is_idle and not adapter.clip_limit else clip.proceed()


def apply_limit(step: Call, adapter: OptimizerAdapter) -> object:
    asked, usual = step.memory(_Asked), adapter.clip_limit
    if not asked.holds(adapter) or asked.limit == usual:
        return step.proceed()
    step.changes_update(adapter.engine.step_would_update)
    adapter.set_clip_limit(asked.limit)
    try:
        return step.proceed()
    finally:
        adapter.set_clip_limit(usual)


PATCH = Patch(
    name="script-clipping",
    summary="The script's own clip_grad_norm_ has no effect.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "every run but a pipeline",
            lambda run: not run.pipeline,
            [
                points.SCRIPT_CLIP.on(note_limit),
                points.SCRIPT_CLIP.on(put_crash_off),
                points.ENGINE_STEP.on(apply_limit),
            ],
        ),
    ),
    precondition="the script calls clip_grad_norm_ under ZeRO or accelerate, with another limit than the config's",
    wraps=(Role.DEFER_UPDATE,),
    symptoms=(Symptom.SCRIPTS_LIMIT,),
)
