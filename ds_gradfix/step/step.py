"""The state of one optimizer step: its phase, its gradient norm, and the verdict on whether it is skipped."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple, Optional

from ..utils.tensors import as_floats
from ..utils.types import Tensor

CLIP_EPSILON = 1e-6  # Both PyTorch and DeepSpeed add this to the norm.

# "overflow" is a non-finite gradient under a loss scale, and the only reason that lowers the scale.
SkipReason = Literal["overflow", "nonfinite", "spike"]


class Phase(IntEnum):
    """Every step, under every optimizer wrapper, passes through all of them, in this order."""

    BACKWARD = 0
    GRADIENTS_FINAL = 1
    NORM_KNOWN = 2
    VERDICT = 3
    DONE = 4  # The step has been applied or skipped.
    RECORDED = 5


_PHASES = tuple(Phase)


class Gradient(NamedTuple):
    """This rank's part of a parameter's gradient. It still carries the loss scale."""

    param: Tensor
    values: Tensor
    start: int = 0  # The part begins at this index of the flattened parameter.


# A rule is called once the norm is known. It must give the same answer on every rank.
Rule = Callable[["Step"], Optional[SkipReason]]
Listener = Callable[["Step"], object]


class Step:
    """Only the optimizer adapter advances a step, so no order of patches can change its verdict. Others read it."""

    def __init__(
        self,
        gradients: Callable[[], list[Gradient]],
        rules: Sequence[Rule] = (),
        listeners: Mapping[Phase, Sequence[Listener]] | None = None,
    ) -> None:
        self._gradients, self._rules, self._listeners = gradients, rules, listeners or {}
        self._phase = Phase.BACKWARD
        self._scaled_norm: float | None = None
        self._skip_reason: SkipReason | None = None
        self.number, self.clip_limit = 0, 0.0  # Steps count from 1. A limit of 0 means no clipping.
        self.loss_scale, self.scales_loss = 1.0, False  # This step's gradients carry this scale.
        self.typical_norm: float | None = None  # It is None while too few recent norms are known.
        # This counts only the steps that all ranks take together, so they agree on it. It is 0 in any other step.
        self.shared_number = 0
        self.backwards = 0  # It grows with each backward, and by more than 1 if that passes several outputs.
        self.counted_at_start = 0  # The engine had counted so many micro-batches at the first of them.
        self.was_cleaned = False  # It had a NaN or inf that the script has kept from the update.
        self.norm_is_shared = True  # The norm is sure to be the same on every rank.
        self.found_by_scan = False  # A scan has found the gradient bad, and no rule was asked.
        self.once_applied: list[Callable[[], None]] = []  # These are called after the update, if there is one.
        # These are called once, before the script next sets a gradient with safe_set_full_grad or its like.
        self.before_gradient_write: list[Callable[[], object]] = []
        self._question: Callable[[], Tensor] | None = None
        self._answer = False

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def under_way(self) -> bool:
        """Whether DeepSpeed is inside this step. A script may call the same methods at any other time."""
        return Phase.BACKWARD < self._phase < Phase.DONE

    @property
    def scaled_norm(self) -> float | None:
        return self._scaled_norm

    @property
    def norm_is_bad(self) -> bool:
        return self._scaled_norm is not None and not math.isfinite(self._scaled_norm)

    @property
    def skip_reason(self) -> SkipReason | None:
        return self._skip_reason

    @property
    def skipped(self) -> bool:
        return self._skip_reason is not None

    @property
    def reason_for_bad_gradient(self) -> SkipReason:
        return "overflow" if self.scales_loss else "nonfinite"

    def gradients(self) -> list[Gradient]:
        """Returns the final gradients, also with offload. Without a wrapper, clipping comes before the norm."""
        if not Phase.GRADIENTS_FINAL <= self._phase <= Phase.VERDICT:
            raise RuntimeError(f"A step has no final gradients in the phase {self._phase.name}.")
        return self._gradients()

    def norms(self) -> tuple[float, float] | tuple[None, None]:
        """Returns the norms before and after clipping. They are None if the config turns the norm off."""
        if self._scaled_norm is None:
            return None, None
        if self.norm_is_bad:
            return math.inf, math.inf
        before = self._scaled_norm / self.loss_scale
        return before, before * self.clip_factor(before)

    @property
    def times_typical(self) -> float:
        """The norm as a multiple of the typical one. It is 0 if either is unknown, or if the norm is not finite."""
        norm = self.norms()[0]
        return norm / self.typical_norm if norm and self.typical_norm and not self.norm_is_bad else 0.0

    def clip_factor(self, norm: float) -> float:
        return min(1.0, self.clip_limit / (norm + CLIP_EPSILON)) if self.clip_limit > 0 else 1.0

    def note_gradient_write(self) -> None:
        while self.before_gradient_write:
            self.before_gradient_write.pop()()

    def ask_with_norm(self, question: Callable[[], Tensor]) -> None:
        """Has a flag computed on the device, and read along with the norm. It then costs no host sync of its own."""
        self._question = question

    @property
    def has_question(self) -> bool:
        return self._question is not None

    def answer(self) -> bool:
        """Returns that flag. If the step has not read its norm from the device, this does wait for it."""
        self.read([])
        return self._answer

    # Only the adapter calls the methods below.

    def begin(self, number: int, clip_limit: float, loss_scale: float, scales_loss: bool) -> None:
        self.number, self.clip_limit, self.loss_scale, self.scales_loss = number, clip_limit, loss_scale, scales_loss

    def read(self, values: Sequence[Tensor | float]) -> list[float]:
        question, self._question = self._question, None
        if question is None:
            return as_floats(values)
        *numbers, flag = as_floats([*values, question()])
        self._answer = bool(flag)
        return numbers

    def take_norm(self, scaled_norm: float) -> None:
        """The norm must be the same on every rank. Only the first call counts."""
        if self._phase < Phase.NORM_KNOWN:
            self.advance(Phase.GRADIENTS_FINAL)
            self._scaled_norm = scaled_norm
            self.advance(Phase.NORM_KNOWN)

    def take_verdict(self, found_bad: bool) -> None:
        """`found_bad` is DeepSpeed's own finding, which stands without a rule."""
        self.found_by_scan = found_bad
        if found_bad:
            self.take_norm(math.inf)
            self._scaled_norm, self._skip_reason = math.inf, self.reason_for_bad_gradient
        else:
            self.advance(Phase.NORM_KNOWN)
            self._skip_reason = next(filter(None, (rule(self) for rule in self._rules)), None)
        self.advance(Phase.VERDICT)

    def advance(self, phase: Phase) -> None:
        """Passes through any phases in between, and never goes back."""
        while self._phase < phase:
            self._phase = _PHASES[self._phase + 1]
            for listener in self._listeners.get(self._phase, ()):
                listener(self)
