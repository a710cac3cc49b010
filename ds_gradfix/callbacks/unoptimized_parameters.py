"""Finds parameters that get gradients, and that no optimizer updates.

If the script has given them to the optimizer, PyTorch would train them, so the run stops.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping

from ..compat.optimizers.adapter import OptimizerAdapter, full_size
from ..step import Listener, Phase, Step
from ..utils.lazy import torch
from ..utils.naming import grouped
from ..utils.tensors import any_nonzero, as_floats, checksum
from ..utils.types import Tensor
from .base import Callback

# A parameter that is trainable this long without a gradient, such as an EMA copy, loses no update.
_STEPS_WATCHED = 20


class UnoptimizedParameters(Callback):
    subject = "The search for parameters outside the optimizer"

    def start(self) -> None:
        held = set(self.adapter.optimized_parameters())
        self._names = {param: name for param, name in self.names().items() if param not in held}
        self._frozen_at_first = {param for param in self._names if not param.requires_grad}
        self._steps_left = {param: _STEPS_WATCHED for param in self._names if full_size(param)}
        self._checksums: dict[Tensor, int | None] = {}  # These had a gradient in the previous step.

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.GRADIENTS_FINAL: self._before_update}

    def _before_update(self, step: Step) -> None:
        self.run_local(self._look)
        self.adapter.engine.raise_if_stopped()

    def _look(self) -> None:
        """This runs in every step, since a schedule may unfreeze a parameter at any time."""
        if self._checksums:
            self._report_unmoved()
        trainable = [param for param in self._steps_left if param.requires_grad]
        if not trainable:
            return
        flags = as_floats([param.grad is not None and any_nonzero(param.grad) for param in trainable])
        for param, has_gradient in zip(trainable, flags):
            self._steps_left[param] -= 1
            if has_gradient or not self._steps_left[param]:
                del self._steps_left[param]
        self._checksums = {param: self._checksum(param) for param, flag in zip(trainable, flags) if flag}

    def _checksum(self, param: Tensor) -> int | None:
        weight = self.adapter.own_weight(param)[0]
        return None if weight is None or not weight.numel() else int(checksum(weight))

    def _report_unmoved(self) -> None:
        """A script may update a parameter by hand."""
        before, self._checksums = self._checksums, {}
        if unmoved := [param for param in before if self._checksum(param) == before[param]]:
            stepped = _stepped_by_any_optimizer()
            self._report([param for param in unmoved if id(param) not in stepped])

    def _report(self, params: list[Tensor]) -> None:
        if late := [param for param in params if param in self._frozen_at_first]:
            names = grouped(self._names[param] for param in late)
            cause = (
                f"Unfrozen after deepspeed.initialize(), and so never updated: {names}. "
                "Keep them trainable and in the optimizer until the engine is built, and freeze them after that."
            )
            if any(map(self.adapter.was_given_by_script, late)):
                self.stop_for_stage("late-thaw", cause)
            else:
                self.warn_for_stage(cause)
        if left_out := [self._names[param] for param in params if param not in self._frozen_at_first]:
            self.warn_for_stage(
                f"Trainable but not in the optimizer, and so never updated: {grouped(left_out)}. "
                "Build the optimizer after adding them to the model, or freeze them."
            )


def _stepped_by_any_optimizer() -> set[int]:
    """Finds a script's other optimizers and engines too. That is slow, so it runs only just before a warning."""
    params, optimizer_class = [], torch.optim.Optimizer
    for each in gc.get_objects():
        bases = type(each).__mro__
        if optimizer_class in bases:
            params += [param for group in vars(each).get("param_groups", ()) for param in group["params"]]
        elif OptimizerAdapter in bases and each.engine.exists:
            params += each.optimized_parameters()
    return set(map(id, params))
