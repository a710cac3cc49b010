"""Finds out why parameters get no gradient: their module does not run, or the graph is cut after it."""

from __future__ import annotations

import functools
import os
import traceback
from typing import Any

from ..utils.lazy import torch
from ..utils.naming import describe_module
from .base import RunLocal
from .probe import ModelProbe, tensors_in

CHECKPOINTED = (
    "Reentrant activation checkpointing drops the gradients of a block whose input needs none. "
    "Pass use_reentrant=False, or call model.enable_input_require_grads()."
)
NO_GRAD = "It runs under torch.no_grad(). Take it out of there, or freeze it."
DETACHED = "Its output is detached or does not reach the loss. Look for .detach(), .data or a dropped tuple member."


class GraphTrace(ModelProbe):
    def __init__(self, model: Any, run_local: RunLocal, suspects: dict[Any, str]) -> None:
        super().__init__(model, run_local)
        self.reached: set[Any] = set()  # by autograd, be it with zeros
        self._suspects = suspects
        self._without_grad: dict[Any, tuple[str, str]] = {}
        self._bits: dict[Any, int] = {}
        self._below: dict[Any, int] = {}  # by autograd node: the bits of the parameters that it depends on
        self._outputs: list[tuple[int, str]] = []  # in order of time: an output's bits, and its module
        self._inside: dict[str, list[Any]] = {}  # by module: the suspects in it

    def attach(self) -> None:
        for param, name in self._suspects.items():
            if name.rpartition(".")[0] in self.modules:
                self.on_gradient(param, self._see_gradient, param)
                while name:
                    name = name.rpartition(".")[0]
                    self._inside.setdefault(name, []).append(param)
        for name in self._inside:
            self.after_forward(name, self._see_module_run)

    def leave(self) -> None:
        super().leave()
        self._below.clear()

    def follow_graph(self) -> None:
        """From now on, also finds the last module whose output depends on each parameter. This is slow."""
        followed = self._inside.get("", ())
        unexplained = [param for param in followed if param not in self.reached and param not in self._without_grad]
        self._bits = {param: 1 << index for index, param in enumerate(unexplained)}
        for name in self.modules if unexplained else ():
            self.after_forward(name, self._see_output)

    def cuts(self) -> dict[Any, tuple[str, str]]:
        """Where the graph ends, and why. A parameter that the forward has not used is left out."""
        cuts, placed = dict(self._without_grad), 0
        for bits, place in reversed(self._outputs):
            if fresh := bits & ~placed:
                cuts.update({param: (place, DETACHED) for param, bit in self._bits.items() if bit & fresh})
                placed |= fresh
        return cuts

    def _see_gradient(self, param: Any, gradient: Any) -> None:
        self.reached.add(param)

    def _see_module_run(self, name: str, module: Any, inputs: object, output: object) -> None:
        """Inner modules finish first, so the outermost one that ran without gradients has the last word."""
        if torch.is_grad_enabled():
            return
        files = (os.path.basename(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
        why = CHECKPOINTED if any(file.startswith("checkpoint") for file in files) else NO_GRAD
        for param in self._inside[name]:
            if param in self._without_grad or self._suspects[param].rpartition(".")[0] == name:
                self._without_grad[param] = describe_module(name, module), why

    def _see_output(self, name: str, module: Any, inputs: object, output: object) -> None:
        for tensor in tensors_in(output):
            if bits := self._parameters_below(tensor.grad_fn):
                self._outputs.append((bits, describe_module(name, module)))

    def _parameters_below(self, top: Any) -> int:
        below = self._below
        below[None] = 0
        stack = [top]  # graphs are too deep for recursion
        while stack:
            node = stack[-1]
            if node in below:
                stack.pop()
                continue
            children = [child for child, _ in node.next_functions]
            if waiting := [child for child in children if child not in below]:
                stack += waiting
            else:
                own = self._bits.get(getattr(node, "variable", None), 0)
                below[node] = functools.reduce(int.__or__, (below[child] for child in children), own)
        return below[top]
