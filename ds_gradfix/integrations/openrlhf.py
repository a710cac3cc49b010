"""Adds both norms and the skip count to the logs in which OpenRLHF has a grad_norm."""

import weakref
from typing import Any

from .integration import Function, Host, Integration


def integrate(module: Any, host: Host) -> None:
    model_of: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()

    def note_model(original: Function, strategy: Any, model: Any) -> Any:
        model_of[strategy] = weakref.ref(model)
        return original(strategy, model)

    # Its trainers average a step's logs over the ranks, and then hand them to the progress bar and the loggers.
    def add_keys(original: Function, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        logs = original(strategy, *args, **kwargs)
        if isinstance(logs, dict) and "grad_norm" in logs and strategy in model_of:
            model = model_of[strategy]()
            if adapter := host.adapter_of(model) or host.adapter_of(getattr(model, "model", None)):
                logs.update(adapter.history.finite_values())
        return logs

    if hasattr(module.DeepspeedStrategy, "get_grad_norm"):  # Older versions log no norm.
        host.wrap(module, "DeepspeedStrategy.get_grad_norm", note_model)
        host.wrap(module, "DeepspeedStrategy.all_reduce", add_keys)


LOGS = Integration(
    name="openrlhf-logs",
    summary="Adds both norms and the count of skipped steps to OpenRLHF's logs.",
    module="openrlhf.utils.deepspeed.deepspeed",
    install=integrate,
)
