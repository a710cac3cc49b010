"""Moves each optimizer step through its phases, in the way that all optimizer families share."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from ...run_info import Family, OptimizerKind, Role
from ...step import Gradient, History, Listener, Phase, Rule, Step
from ...utils import graph
from .. import parallel
from ..engine import Engine
from ..hooks import Call, HookPoint, Hooks, points
from ..hooks.calls import InnerStep, ScaleUpdate
from . import together


class LeaveStep(Exception):
    """A hook raises this to leave a skipped step before it has changed anything. Another hook catches it."""


class StepOwner(ABC):
    """The part of OptimizerAdapter that owns the Step. It begins it, takes its verdict, and records it.

    Each family adds the hooks by which it learns the norm and skips a step.
    """

    family: ClassVar[Family]
    step_point: ClassVar[HookPoint[Call]] = points.OPTIMIZER_STEP
    partitioned: ClassVar[bool] = False  # Each rank updates only its own part of the weights.

    def __init__(self, engine: Engine, wrapper: Any) -> None:
        self.engine = engine
        self.wrapper = wrapper  # This is DeepSpeed's object, which only compat/ may use.
        self.history = History()
        self._rules: Sequence[Rule] = ()
        self._listeners: Mapping[Phase, Sequence[Listener]] = {}
        self.roles_disabled: Collection[Role] = ()
        self.step = Step(self.final_gradients)
        # We may add a collective only while all ranks are known to be in the same step, save or load.
        self.ranks_are_together = False
        self.shared_steps = 0
        # The engine does not count a step that the script takes on the wrapper.
        self.is_uncounted, self.uncounted_steps, self.uncounted_skips = False, 0, 0
        self.has_stepped_apart = False  # The replicas may then differ on purpose.
        self.has_reduced = False
        # From the load of a checkpoint that stock has trained until the next update, this is the scale that it lacked.
        self.loss_scale_of_stock: float | None = None

    def configure(
        self, rules: Sequence[Rule], listeners: Mapping[Phase, Sequence[Listener]], roles_disabled: Collection[Role]
    ) -> None:
        """Call this once the engine is built. Without rules, only DeepSpeed itself skips a step."""
        self._rules, self._listeners, self.roles_disabled = rules, listeners, roles_disabled
        self._renew_step()
        self.clear_verdict()  # accelerate checks only once, just after the build, whether the flag exists.

    def outer_hooks(self) -> Hooks:
        """These run outside every patch."""
        return [
            points.BACKWARD.on(_count_backward),
            points.OUTPUT_GRADIENT.on(_count_backward),
            points.MODEL_STEP.on(_record),
            self.step_point.on(_begin_and_finish),
            points.UPDATE_SCALE.on(_skip_on_overflow),
            points.INNER_STEP.on(_update_unless_skipped),
            *together.hooks_outside_patches(self),
        ]

    def inner_hooks(self) -> Hooks:
        """These run inside every patch."""
        return [self.step_point.on(_gradients_are_final)]

    @cached_property
    def kind(self) -> OptimizerKind:
        return OptimizerKind.of(type(self.engine.user_optimizer).__name__)

    @cached_property
    def tensor_parallel(self) -> bool:
        return parallel.tensor_parallel_size(self.engine) > 1

    @cached_property
    def has_replicas(self) -> bool:
        return parallel.data_parallel_size(self.engine) > 1

    @property
    def steps_taken(self) -> int:
        """Messages go by this count, and checkpoints by the engine's."""
        return self.engine.steps_taken + self.uncounted_steps

    @property
    def steps_skipped(self) -> int:
        return self.engine.steps_skipped + self.uncounted_skips

    @property
    def clip_limit(self) -> float:
        """The next step will clip to this norm, or not at all if it is 0."""
        return float(self.wrapper.clip_grad)

    @property
    def loss_scale(self) -> float:
        return 1.0

    @property
    def lowest_loss_scale(self) -> float | None:
        """This is None unless the scale is dynamic."""
        return None

    @property
    def scales_loss(self) -> bool:
        return self.lowest_loss_scale is not None or self.loss_scale != 1 or bool(self.engine.raw.fp16_enabled())

    @property
    def coming_step_is_shared(self) -> bool:
        """With the reduction off, a replica may take any number of steps of its own, as in local SGD."""
        return self.partitioned or self.has_reduced or self.kind.compresses or not self.has_replicas

    @property
    def has_rules(self) -> bool:
        return bool(self._rules)

    @property
    def verdict_is_pending(self) -> bool:
        """Says whether the verdict will come only from inside the user's optimizer."""
        return False

    @property
    def found_overflow(self) -> bool:
        """Says whether DeepSpeed itself has found one in this step."""
        return bool(getattr(self.wrapper, "overflow", False))

    @property
    def stock_skips_too(self) -> bool:
        """Says of a skipped step whether DeepSpeed would have skipped it by itself."""
        return self.step.norm_is_bad and (self.step.scales_loss or self._stock_finds_bad_gradient())

    def _stock_finds_bad_gradient(self) -> bool:
        """From 0.19.8, the wrappers also test the norm."""
        tests_norm = hasattr(sys.modules["deepspeed.runtime.utils"], "is_invalid_grad_norm")
        # Outside fp16, a scan under ZeRO may be our own.
        return (self.step.found_by_scan and not self.partitioned) or (tests_norm and self.family is not Family.PLAIN)

    def decide(self, found_bad: bool = False) -> None:
        if self.step.phase < Phase.VERDICT:
            self.step.take_verdict(found_bad)
            self._show_verdict(self.step.skipped)

    def clear_verdict(self) -> None:
        """Outside fp16, DeepSpeed never clears its overflow flag, and would skip every later step."""
        self._show_verdict(False)

    def _show_verdict(self, skipped: bool) -> None:
        """Sets DeepSpeed's overflow flag, by which the engine, accelerate and Trainer hold the scheduler back."""
        if self._rules and not isinstance(getattr(type(self.wrapper), "overflow", None), property):
            self.wrapper.overflow = skipped

    def _renew_step(self) -> None:
        self.step = Step(self.final_gradients, self._rules, self._listeners)

    def _begin_step(self) -> None:
        if self.step.phase > Phase.BACKWARD:  # A script has stepped the wrapper itself, or a step has raised.
            self._renew_step()
        self.step.begin(self.steps_taken + 1, self.clip_limit, self.loss_scale, self.scales_loss)
        self.ranks_are_together, self.has_reduced = self.coming_step_is_shared, False
        self.has_stepped_apart |= not self.ranks_are_together
        self.step.shared_number = self.shared_steps + 1 if self.ranks_are_together else 0
        self.step.typical_norm, self.step.norm_is_shared = self.history.recent.typical, self._norm_is_shared()
        self.clear_verdict()

    def _norm_is_shared(self) -> bool:
        """With model parallelism or BF16_Optimizer, all ranks have the same norm only if the patches see to it."""
        engine = self.engine
        is_split = engine.is_pipeline or engine.has_experts or self.tensor_parallel or self.family is Family.BF16
        if is_split and not (self.has_rules and {Role.EQUAL_NORMS, Role.WHOLE_NORM}.isdisjoint(self.roles_disabled)):
            return False
        return self.ranks_are_together and engine.reduces_gradients and not self.kind.compresses

    @abstractmethod
    def final_gradients(self) -> list[Gradient]: ...


def _count_backward(backward: Call, adapter: StepOwner) -> object:
    """One that only passes through a frozen model, such as a GAN's critic, leaves it no gradient."""
    if not graph.is_for_chosen_inputs() and any(param.requires_grad for param in adapter.engine.model.parameters()):
        if not adapter.step.backwards:
            adapter.step.counted_at_start = adapter.engine.micro_batches_counted
        adapter.step.backwards += 1
    return backward.proceed()


def _record(model_step: Call, adapter: StepOwner) -> object:
    result = model_step.proceed()
    step = adapter.step
    if step.phase is Phase.DONE:  # A subclass of the engine may have left the optimizer's step out.
        adapter.shared_steps = step.shared_number or adapter.shared_steps
        if not step.skipped:
            adapter.loss_scale_of_stock = None
        if adapter.is_uncounted:
            adapter.uncounted_steps += 1
            adapter.uncounted_skips += step.skipped
        adapter.history.add(step, adapter.steps_skipped)
        if adapter.engine.has_monitors:
            adapter.engine.write_to_monitors(adapter.history.logged_values())
        try:
            step.advance(Phase.RECORDED)
        finally:
            adapter.ranks_are_together = False
        adapter._renew_step()
    return result


def _begin_and_finish(step: Call, adapter: StepOwner) -> object:
    adapter._begin_step()
    try:
        result = step.proceed()
    except BaseException:
        adapter._renew_step()
        raise
    adapter.decide(adapter.found_overflow)
    for count in () if adapter.step.skipped else adapter.step.once_applied:
        count()
    adapter.step.advance(Phase.DONE)
    return result


def _gradients_are_final(step: Call, adapter: StepOwner) -> object:
    adapter.step.advance(Phase.GRADIENTS_FINAL)
    return step.proceed()


def _skip_on_overflow(update: ScaleUpdate, adapter: StepOwner) -> object:
    """If DeepSpeed's own scan has found an overflow, this is the last moment at which the gradients exist."""
    if update.overflow and adapter.step.under_way:
        adapter.decide(found_bad=True)
    return update.proceed()


def _update_unless_skipped(inner_step: InnerStep, adapter: StepOwner) -> object:
    """This is how a run without a wrapper skips. The wrappers do not come here in a skipped step."""
    if not adapter.verdict_is_pending:
        adapter.decide()
    return None if adapter.step.skipped else inner_step.proceed()
