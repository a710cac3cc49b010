"""Follows a model's modules through a training forward, and leaves no trace on the model."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping

from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import Forward
from ..compat.optimizers.adapter import OptimizerAdapter
from ..utils.gradient_hook import GradientHook
from ..utils.lazy import compile_check, torch
from ..utils.tensors import are_stand_ins, dense_tensors_in
from ..utils.types import Module, Tensor
from .base import Callback, RunLocal


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yields the ordinary float tensors in a module's input or output. float8 and most subclasses lack kernels."""
    for each in dense_tensors_in(value):
        if each.is_floating_point() and each.element_size() > 1 and not each.is_meta:
            yield each


def _is_compiled(module: Module) -> bool:
    return (
        isinstance(module, torch.jit.ScriptModule)
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        or "_orig_mod" in module._modules
    )


def _eager_modules(model: Module) -> dict[str, Module]:
    """Returns the modules that lie outside every compiled or scripted one."""
    found, compiled = {}, set()
    for name, module in model.named_modules():
        if name.rpartition(".")[0] in compiled or _is_compiled(module):
            compiled.add(name)
        else:
            found[name] = module
    return found


class ModelProbe:
    """A set of hooks on a model, none of which ends up in a pickle or a copy of it.

    The hooks on modules exist only between `enter` and `leave`. Those on parameters stay until `remove`.
    """

    def __init__(self, model: Module, run_local: RunLocal) -> None:
        self.model, self.modules = model, _eager_modules(model)
        self.forwards = 0
        self._run_local, self._is_compiling = run_local, compile_check()
        self._hooks: list[tuple[Module, Callable[..., None]]] = []
        self._handles: list[GradientHook] = []

    def after_forward(self, name: str, observe: Callable[[str, Module, object, object], None]) -> None:
        """Calls observe(name, module, inputs, output)."""
        module = self.modules[name]
        self._hooks.append((module, self.as_hook(observe, name)))

    def on_gradient(self, param: Tensor, observe: Callable[..., None], *args: object) -> None:
        """Calls observe(*args, gradient)."""
        if param.requires_grad:
            self._handles.append(GradientHook(param, self.as_hook(observe, *args)))

    def as_hook(self, observe: Callable[..., None], *args: object) -> Callable[..., None]:
        run_local, is_compiling = self._run_local, self._is_compiling

        def hook(*seen: object) -> None:
            # A compiled function may call a module that is not compiled itself. Under vmap, values cannot be kept.
            if not is_compiling() and not are_stand_ins():
                run_local(observe, *args, *seen)

        return hook

    def enter(self, inputs: object) -> None:
        self.forwards += bool(self.modules)
        for module, hook in self._hooks:
            hooks = module._forward_hooks
            assert isinstance(hooks, OrderedDict)
            # The key is the same in all forwards, or a compiled graph's guards would fail each time.
            hooks[id(hook)] = hook
            hooks.move_to_end(id(hook), last=False)  # It must run before ZeRO-3's hook, which replaces the output.
            # The forward itself may copy or save the model.
            vars(hooks)["__reduce_ex__"] = functools.partial(_reduce_without_probes, hooks)

    def leave(self) -> None:
        for module, hook in self._hooks:
            module._forward_hooks.pop(id(hook), None)
            vars(module._forward_hooks).pop("__reduce_ex__", None)

    def remove(self) -> None:
        self.leave()
        self._hooks = []
        while self._handles:
            self._handles.pop().remove()


def _reduce_without_probes(hooks: Mapping[int, object], protocol: int) -> object:
    theirs = [(key, hook) for key, hook in hooks.items() if getattr(hook, "__module__", None) != __name__]
    return OrderedDict(theirs).__reduce_ex__(protocol)


class ProbingCallback(Callback):
    """A callback that puts its probe, while it has one, around each training forward of the engine."""

    probe: ModelProbe | None = None

    def outer_hooks(self) -> Hooks:
        return () if self.probe is None else [points.FORWARD.on(self._around_forward)]

    def _around_forward(self, forward: Forward, adapter: OptimizerAdapter) -> object:
        probe = self.probe
        if probe is None or not (probe.model.training and torch.is_grad_enabled()):
            return forward.proceed()
        self.run_local(probe.enter, forward.inputs)
        try:
            return forward.proceed()
        finally:
            self.run_local(probe.leave)

    def detach(self) -> None:
        if self.probe is not None:
            self.probe.remove()
            self.probe = None
            self.renew_hooks()
