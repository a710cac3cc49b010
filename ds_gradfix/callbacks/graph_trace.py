"""Finds out why parameters get no gradient: their module does not run, or the graph is cut after it."""

import inspect
import os
import traceback
from contextlib import ExitStack
from types import CodeType, FrameType

from ..utils.graph import walk
from ..utils.lazy import torch
from ..utils.naming import describe_module
from ..utils.overrides import overridden
from ..utils.types import Module, Node, Tensor
from .base import RunLocal
from .probe import ModelProbe, tensors_in

CHECKPOINTED = (
    "Reentrant activation checkpointing drops the gradients of a block whose input needs none. "
    "Pass use_reentrant=False, or call model.enable_input_require_grads()."
)
NO_GRAD = "It runs under torch.no_grad(). Run it with gradients enabled, or freeze it."
DETACHED = "Its output is detached or does not reach the loss. Look for .detach(), .data or a dropped tuple member."


def _is_of_checkpoint(code: CodeType) -> bool:
    """torch, DeepSpeed and others each have a class for it, in a file of such a name."""
    return code.co_name == "forward" and os.path.basename(code.co_filename).startswith("checkpoint")


def _cuts_graph(frame: FrameType) -> bool:
    """Whether this is the forward of a reentrant checkpoint, none of whose inputs needs a gradient."""
    return _is_of_checkpoint(frame.f_code) and not any(getattr(frame.f_locals.get("ctx"), "needs_input_grad", [True]))


def _apply(kind: type, *args: object, **kwargs: object) -> object:
    """A checkpoint runs its forward without gradients anyway, so this frame keeps the mode that held before."""
    had_gradients = torch.is_grad_enabled()  # noqa: F841
    return vars(torch.autograd.Function)["apply"].__func__(kind, *args, **kwargs)


def _is_cut_by_checkpoint() -> bool:
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    modes = [frame.f_locals["had_gradients"] for frame in frames if frame.f_code is _apply.__code__]
    return any(map(_cuts_graph, frames)) and all(modes[-1:])


class GraphTrace(ModelProbe):
    """Watches the suspects, which are parameters that have had no gradient so far, given with their names.

    After attach(), it sees which of them autograd reaches, and which run with gradients disabled. After follow_graph(),
    it also finds where the graph ends for the rest.
    """

    def __init__(self, model: Module, run_local: RunLocal, suspects: dict[Tensor, str]) -> None:
        super().__init__(model, run_local)
        self.reached: set[Tensor] = set()  # A gradient of zeros counts too.
        self._suspects = suspects
        self._suspects_in_module: dict[str, list[Tensor]] = {}
        self._without_grad: dict[Tensor, tuple[str, str]] = {}
        self._in_forward = ExitStack()
        self._unexplained: set[Tensor] = set()
        self._outputs: list[tuple[Node | None, str]] = []  # These are the current forward's, each with its module.
        self._last_module: dict[Tensor, str] = {}

    def attach(self) -> None:
        for param, name in self._suspects.items():
            if name.rpartition(".")[0] in self.modules:
                self.on_gradient(param, self._see_gradient, param)
                while name:
                    name = name.rpartition(".")[0]
                    self._suspects_in_module.setdefault(name, []).append(param)
        for name in self._suspects_in_module:
            self.after_forward(name, self._see_module_run)

    def follow_graph(self) -> None:
        """From now on, also finds the last module whose output depends on each parameter. This is slow."""
        self._unexplained = set(self._suspects_in_module.get("", ())) - self.reached - self._without_grad.keys()
        for name in self.modules if self._unexplained else ():
            self.after_forward(name, self._see_output)

    def enter(self, inputs: object) -> None:
        super().enter(inputs)
        for kind in torch.autograd.Function.__subclasses__():
            code = getattr(inspect.unwrap(kind.forward), "__code__", None)
            if code and _is_of_checkpoint(code) and "apply" not in vars(kind):
                self._in_forward.enter_context(overridden(kind, "apply", classmethod(_apply)))

    def leave(self) -> None:
        """Goes through the outputs from the last to the first, so that each parameter is found under its last one."""
        super().leave()
        self._in_forward.close()
        outputs, self._outputs = self._outputs, []
        seen: set[tuple[Node, int]] = set()
        for top, module in reversed(outputs):
            leaves = (getattr(node, "variable", None) for node, _ in walk(top, seen=seen))
            self._last_module.update(dict.fromkeys(self._unexplained.intersection(leaves), module))

    def cuts(self) -> dict[Tensor, tuple[str, str]]:
        """Says for each parameter where the graph ends, and why. One that the forward has not used is left out."""
        return {**self._without_grad, **{param: (module, DETACHED) for param, module in self._last_module.items()}}

    def _see_gradient(self, param: Tensor, gradient: Tensor) -> None:
        self.reached.add(param)

    def _see_module_run(self, name: str, module: Module, inputs: object, output: object) -> None:
        """Inner modules finish first, so the outermost one that ran without gradients has the last word."""
        if torch.is_grad_enabled():
            return
        why = CHECKPOINTED if _is_cut_by_checkpoint() else NO_GRAD
        for param in self._suspects_in_module[name]:
            if why == NO_GRAD and self._without_grad.get(param, ("", why))[1] == CHECKPOINTED:
                continue  # The script may run the same block again for a target.
            if param in self._without_grad or self._suspects[param].rpartition(".")[0] == name:
                self._without_grad[param] = describe_module(name, module), why

    def _see_output(self, name: str, module: Module, inputs: object, output: object) -> None:
        self._outputs += [(tensor.grad_fn, describe_module(name, module)) for tensor in tensors_in(output)]
