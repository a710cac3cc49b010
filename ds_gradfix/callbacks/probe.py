"""Follows a model's modules through a training forward, and leaves no trace on the model."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..compat.hooks import points
from ..compat.hooks.calls import Forward
from ..compat.hooks.points import Hooks
from ..compat.optimizers.adapter import OptimizerAdapter
from ..utils.gradient_hook import GradientHook
from ..utils.lazy import compile_check, torch
from .base import Callback

Attempt = Callable[..., Any]


def tensors_in(value: object) -> Iterator[Any]:
    """The ordinary floating-point tensors in a module's input or output. float8 and most subclasses lack kernels."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        tensor: Any = value
        ordinary = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if ordinary and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
            yield tensor
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def _is_compiled(module: Any) -> bool:
    return (
        isinstance(module, torch.jit.ScriptModule)
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        or "_orig_mod" in module._modules
    )


def eager_modules(model: Any) -> dict[str, Any]:
    """By name, those outside every compiled or scripted one."""
    found, compiled = {}, set()
    for name, module in model.named_modules():
        if name.rpartition(".")[0] in compiled or _is_compiled(module):
            compiled.add(name)
        else:
            found[name] = module
    return found


class ModelProbe:
    """Its module hooks are there only during the engine's forward. Those on parameters are in no pickle or copy."""

    def __init__(self, model: Any, run_local: Attempt) -> None:
        self.model, self.modules = model, eager_modules(model)
        self.forwards = 0
        self._run_local, self._is_compiling = run_local, compile_check()
        self._hooks: list[tuple[Any, Callable[..., None]]] = []  # by module
        self._handles: list[Any] = []

    def after_forward(self, name: str, observe: Callable[[str, Any, object, object], None]) -> None:
        """Calls observe(name, module, inputs, output)."""
        module = self.modules[name]
        self._hooks.append((module, self.as_hook(observe, name)))

    def on_gradient(self, param: Any, observe: Callable[..., None], *args: object) -> None:
        """Calls observe(*args, gradient)."""
        if param.requires_grad:
            self._handles.append(GradientHook(param, self.as_hook(observe, *args)))

    def as_hook(self, observe: Callable[..., None], *args: object) -> Callable[..., None]:
        run_local, is_compiling = self._run_local, self._is_compiling

        def hook(*seen: object) -> None:
            # A compiled function may call a module that is not compiled itself. Under vmap, values cannot be kept.
            if not is_compiling() and not torch._C._are_functorch_transforms_active() and not torch.jit.is_tracing():
                run_local(observe, *args, *seen)

        return hook

    def enter(self, inputs: object) -> None:
        self.forwards += bool(self.modules)
        for module, hook in self._hooks:
            hooks = module._forward_hooks
            # One key for all forwards, or a compiled graph's guards would fail each time.
            hooks[id(hook)] = hook
            hooks.move_to_end(id(hook), last=False)  # ahead of ZeRO-3's, which replaces the output
            # For a forward that copies or saves the model.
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


def _reduce_without_probes(hooks: Any, protocol: int) -> Any:
    theirs = [(key, hook) for key, hook in hooks.items() if getattr(hook, "__module__", None) != __name__]
    return OrderedDict(theirs).__reduce_ex__(protocol)


class ProbingCallback(Callback):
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
