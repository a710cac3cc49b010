"""Measures what DeepSpeed multiplies a loss by, so that it can be compared with what the caller asked for."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING

from ...compat.hooks.calls import Backward
from ...compat.optimizers.adapter import OptimizerAdapter
from ...utils.graph import walk
from ...utils.lazy import torch
from ...utils.types import Dtype, Node, Tensor
from .expected_factor import expected_factors

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle


class LossFactor:
    """Follows one backward. DeepSpeed applies its factors at the loss, and some releases also at the outputs."""

    def __init__(self) -> None:
        self.has_loss = False
        self.dtype: Dtype | None = None
        self.uneven: set[Tensor] = set()  # The gradients of these are sums of terms with different factors.
        self.expected: tuple[float, ...] = (1.0,)
        self._at_loss: Tensor | None = None
        self._handles: list[RemovableHandle] = []
        self._at_outputs: Tensor | None = None
        self._loss: Tensor | None = None
        self._dividing_nodes: set[Node] = set()
        self._divisions: dict[Tensor, int] = {}
        self._usual_divisions = 0  # This is for parameters that reentrant checkpointing keeps out of the graph.

    def see_loss(self, backward: Backward, adapter: OptimizerAdapter) -> None:
        loss = backward.loss
        if not (torch.is_tensor(loss) and loss.grad_fn is not None and loss.numel() == 1):
            return
        self.expected = expected_factors(backward, loss.grad_fn, adapter)
        self._handles = _hook_ahead_of_all(loss, loss.grad_fn, self._see_factor)
        self.has_loss, self.dtype, self._loss = True, loss.dtype, loss

    def _see_factor(self, gradient: Tensor) -> None:
        if self._at_loss is None:
            self._at_loss = gradient.detach().clone()  # A custom backward may divide it in place.

    def see_output(self, before: Tensor | None, after: Tensor) -> None:
        """See an output's gradient before and after DeepSpeed's hook on it."""
        if before is not after and before is not None and before.numel():
            self._dividing_nodes.add(torch._C._current_autograd_node())
            if self._at_outputs is None:
                sizes = [torch.linalg.vector_norm(each.detach(), math.inf).float() for each in (after, before)]
                self._at_outputs = (sizes[0] / sizes[1]).nan_to_num(1.0)

    def finish(self, params: Container[Tensor]) -> None:
        """Let go of the graph, which would keep its other leaves alive too."""
        if self._loss is not None and self._dividing_nodes:
            self._count_divisions(self._loss, params)
        else:
            self._usual_divisions = int(bool(self._dividing_nodes))
        for handle in self._handles:
            handle.remove()
        self._loss, self._dividing_nodes, self._handles = None, set(), []

    def _count_divisions(self, loss: Tensor, params: Container[Tensor]) -> None:
        """Count the dividing nodes on every path from the loss to each parameter."""
        counts: dict[Tensor, set[int]] = defaultdict(set)
        for node, count in walk(loss.grad_fn, counted=self._dividing_nodes):
            if (leaf := getattr(node, "variable", None)) is not None and leaf in params:
                counts[leaf].add(count)
        self._divisions = {param: max(each) for param, each in counts.items()}
        self.uneven = {param for param, each in counts.items() if len(each) > 1}
        self._usual_divisions = next(iter(Counter(self._divisions.values()).most_common(1)), (1, 0))[0]

    @property
    def divides_outputs(self) -> bool:
        return self._at_outputs is not None and float(self._at_outputs) != 1

    def weights(self, params: Sequence[Tensor], loss_scale: float) -> list[float]:
        """Return the weights that turn the gradients from autograd into those that the caller asked for."""
        at_loss = 0.0 if self._at_loss is None else float(self._at_loss)
        applied = at_loss if self.has_loss else loss_scale
        at_outputs = 1.0 if self._at_outputs is None else float(self._at_outputs)
        factors = (applied * at_outputs ** self._divisions.get(param, self._usual_divisions) for param in params)
        usual = applied * at_outputs**self._usual_divisions / loss_scale
        expected = min(self.expected, key=lambda each: abs(each - usual) / each)
        return [expected / factor if factor else math.nan for factor in factors]


def _hook_ahead_of_all(loss: Tensor, node: Node, see: Callable[[Tensor], None]) -> list[RemovableHandle]:
    """The first call of `see` brings the loss's gradient before any other hook has changed it.

    An alias of the loss would be simpler, but some releases divide differently if the loss is the forward's own output.
    """
    index = loss.output_nr
    handles = [node.register_prehook(lambda gradients: see(gradients[index]))]
    # Hooks on the tensor precede those on its node, unless an in-place operation has left them on an earlier node.
    if hooks := loss._backward_hooks:
        others = list(hooks)
        handles.append(loss.register_hook(see))
        for key in others:
            hooks[key] = hooks.pop(key)
    return handles
