"""Lets a rank run one job after another, each as if in a fresh process."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from typing import Any

from ...utils.lazy import torch

# What pipelines, experts and autocast leave their state in.
_MODULES = ("utils.groups", "runtime.torch_autocast", "runtime.pipe.p2p", "runtime.utils")


class ProcessWideState:
    def __init__(self) -> None:
        modules = filter(None, (sys.modules.get(f"deepspeed.{name}") for name in _MODULES))
        self._saved = {module: _copied(vars(module)) for module in modules}
        self._groups: dict[tuple[str, int], Any] = {}
        self._asked: Counter[str] = Counter()
        self._new_group, torch.distributed.new_group = torch.distributed.new_group, self._recycled_group

    def restore(self) -> None:
        for module, values in self._saved.items():
            vars(module).update(_copied(values))
        self._asked.clear()
        gc.freeze()

    def _recycled_group(self, *args: Any, **kwargs: Any) -> Any:
        """A group's threads poll for as long as it lives. Within one job, no group is handed out twice."""
        request = repr((args, kwargs))
        self._asked[request] += 1
        key = request, self._asked[request]
        if key not in self._groups:
            self._groups[key] = self._new_group(*args, **kwargs)
        return self._groups[key]


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in values.items() if not name.startswith("__")}
    return {name: value.copy() if isinstance(value, (dict, list)) else value for name, value in own.items()}
