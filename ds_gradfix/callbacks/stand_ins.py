"""Makes a model compute with stand-ins for its weights, so that no gradient and no hook of DeepSpeed's is touched."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ..compat import own_partition, parallel
from ..compat.model_call import is_engine
from ..utils.lazy import torch
from ..utils.overrides import overridden
from ..utils.shadow import shadowed
from ..utils.tensors import dense_tensors_in
from ..utils.types import Module, Tensor
from .base import Callback, FailedElsewhere
from .nan_trace import FirstBadPlace
from .sandbox import Declined, Sandbox

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOKING = ("deepspeed.", "ds_gradfix.patches.", "ds_gradfix.audit.", "ds_gradfix.callbacks.")
_PARAMETER = "_ds_gradfix_stands_for"
_MOST_GATHERS = 100_000


def is_scripts(hook: object) -> bool:
    return not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_HOOKING)


class Gatherer:
    """Gathers ZeRO-3's weights in rounds, past DeepSpeed. In a round, all ranks gather whatever any has asked for.

    A rank that is done, or whose run has raised, goes on to `serve`. So no rank's path or error can hang another.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback, self._gathers = callback, 0
        self.params = list(filter(own_partition.is_partitioned, callback.adapter.engine.model.parameters()))
        self.fetch = functools.lru_cache(maxsize=2)(self._fetch)

    def _fetch(self, param: Tensor) -> Tensor:
        if self._gathers > _MOST_GATHERS:
            raise Declined(f"a second run takes more than {_MOST_GATHERS:,} gathers")
        with torch.utils._python_dispatch._disable_current_modes():
            if not own_partition.can_be_copied(self._callback.adapter.engine, param):
                raise Declined("ZeRO-3 quantizes a weight, keeps it on disk, or spreads it over other ranks")
            if (wholes := self._callback.run_local(self._round, param)) is None:
                raise FailedElsewhere
        return next(whole for whole in wholes if whole is not None)

    def serve(self) -> None:
        while self.params and self._round(None):
            pass
        self.fetch.cache_clear()

    def _round(self, own: Tensor | None) -> list[Tensor | None]:
        exchange, wholes = self._callback.exchange, []
        flags = exchange(parallel.max_over_replicas, [int(param is own) for param in self.params])
        for param in (param for param, is_wanted in zip(self.params, flags) if is_wanted):
            whole = exchange(own_partition.gathered_copy, param)
            wholes.append(whole if param is own else None)
        self._gathers += len(wholes)
        return wholes


@functools.cache
def _stand_in() -> Any:
    class StandIn(torch.autograd.Function):
        """Shows a weight's gradient to `see`, and drops it."""

        @staticmethod
        def forward(context: Any, anchor: Tensor, values: list[Tensor], see: Callable[[Tensor], None]) -> Tensor:
            context.see = see
            return values[0].detach()

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
            return context.see(gradient), None, None

    return StandIn


class _Parameters(dict[str, Any]):
    def __init__(self, module: Module, read: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__(module._parameters.items())
        self._read = read

    def __getitem__(self, name: str) -> Tensor | None:
        param = super().__getitem__(name)
        return None if param is None else self._read(name, param)


def stand_in(model: Module, sandbox: Sandbox, gatherer: Gatherer, trace: FirstBadPlace) -> None:
    """Lasts as long as the sandbox. The trace is shown each call of a module, and each weight's gradient."""
    modules, call = dict(model.named_modules()), torch.nn.Module._call_impl
    own, trained = set(modules.values()), {param for param in model.parameters() if param.requires_grad}
    if any(isinstance(each, torch.jit.ScriptModule) or is_engine(each) for each in own):
        raise Declined("the model holds a scripted module or another engine")
    if any(type(param) is not torch.nn.Parameter for param in trained):
        raise Declined("a weight that trains is of a tensor subclass")
    sandbox.know([each for each in dense_tensors_in(list(model.buffers())) if not each.isnan().any()])
    with sandbox.guard():
        anchor = torch.zeros(()).requires_grad_()
    first = next((param for param in model.parameters() if param in trained), None)

    def read(module: str, name: str, param: Tensor) -> Tensor:
        weight = whole = gatherer.fetch(param) if own_partition.is_partitioned(param) else param
        sandbox.know(whole)
        if param in trained:
            see = functools.partial(trace.see_weight_gradient, module, name, param is first)
            weight = _stand_in().apply(anchor, [whole.data], see)
        if whole is not param:
            vars(weight)[_PARAMETER] = param
        return weight

    def call_if_own(module: Module, /, *args: object, **kwargs: object) -> object:
        is_guarded = torch._C._len_torch_dispatch_stack() > 0  # Another thread may run a model of its own.
        if is_guarded and module not in own and next(module.parameters(), None) is not None:
            raise Declined("the model calls a module with weights that is no part of it")
        trace.see_call(module, (args, kwargs))
        return call(module, *args, **kwargs)

    def pack(tensor: Tensor) -> object:
        """The graph must not keep the gathered weights, or one rank would hold the whole model."""
        param = vars(tensor if tensor._base is None else tensor._base).get(_PARAMETER)
        return tensor.detach() if param is None else (param, tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(saved: Any) -> Tensor:
        return gatherer.fetch(saved[0]).as_strided(*saved[1:]) if isinstance(saved, tuple) else saved

    hooks = {
        module: {kind: OrderedDict(it for it in vars(module)[kind].items() if is_scripts(it[1])) for kind in _HOOKS}
        for module in own
    }
    sandbox.leave_out(own)  # Each is followed from its own attributes, and so to the full depth.
    for module in own:
        functions = module.forward, *(hook for it in hooks[module].values() for hook in it.values())
        for each in (vars(module), type(module), *functions):
            sandbox.keep(each)
    for name, module in modules.items():
        parameters = _Parameters(module, functools.partial(read, name))
        sandbox.enter_context(shadowed(module, _parameters=parameters, **hooks[module]))
    for param in trained:  # The model may also reach a weight in some other way.
        sandbox.callback(param.requires_grad_, True)
        param.requires_grad_(False)
    sandbox.watch(trained)
    sandbox.enter_context(overridden(torch.nn.Module, "_call_impl", call_if_own))
    if gatherer.params:
        sandbox.enter_context(own_partition.all_seem_gathered())
        sandbox.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
