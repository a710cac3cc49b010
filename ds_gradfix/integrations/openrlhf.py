"""Adds both norms and the skip count to the logs in which OpenRLHF has a grad_norm."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from .integration import Function, Host, Integration


def integrate(module: Any, host: Host) -> None:
    asked: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()  # by strategy: the model

    def note_model(original: Function) -> Function:
        @functools.wraps(original)
        def get_grad_norm(strategy: Any, model: Any) -> Any:
            asked[strategy] = weakref.ref(model)
            return original(strategy, model)

        return get_grad_norm

    # Its trainers average a step's logs over the ranks, and then hand them to the progress bar and the loggers.
    def add_keys(original: Function) -> Function:
        @functools.wraps(original)
        def all_reduce(strategy: Any, *args: Any, **kwargs: Any) -> Any:
            logs = original(strategy, *args, **kwargs)
            if host.on and isinstance(logs, dict) and "grad_norm" in logs and strategy in asked:
                model = asked[strategy]()
                if adapter := host.adapter_of(model) or host.adapter_of(getattr(model, "model", None)):
                    logs.update(adapter.history.finite_values())
            return logs

        return all_reduce

    if hasattr(module.DeepspeedStrategy, "get_grad_norm"):  # older versions log no norm
        host.wrap(module, "DeepspeedStrategy.get_grad_norm", note_model)
        host.wrap(module, "DeepspeedStrategy.all_reduce", add_keys)


LOGS = Integration(
    name="openrlhf-logs",
    summary="Adds both norms and the count of skipped steps to OpenRLHF's logs.",
    module="openrlhf.utils.deepspeed.deepspeed",
    install=integrate,
)
