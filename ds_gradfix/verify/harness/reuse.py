"""Lets a rank run one task after another, each as if in a fresh process."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from typing import Any

from ...utils.lazy import torch
from ...utils.types import ProcessGroup

# Pipelines, experts and autocast keep their state in these modules of DeepSpeed.
_MODULES = ("utils.groups", "runtime.torch_autocast", "runtime.pipe.p2p", "runtime.utils")


class ProcessWideState:
    """Remembers DeepSpeed's globals so that it can restore them, and recycles process groups between tasks."""

    def __init__(self) -> None:
        modules = filter(None, (sys.modules.get(f"deepspeed.{name}") for name in _MODULES))
        self._saved = {module: _copied(vars(module)) for module in modules}
        self._groups: dict[tuple[str, int], ProcessGroup] = {}
        self._asked: Counter[str] = Counter()
        self._new_group, torch.distributed.new_group = torch.distributed.new_group, self._recycled_group

    def restore(self) -> None:
        for module, values in self._saved.items():
            vars(module).update(_copied(values))
        self._asked.clear()
        gc.freeze()

    def _recycled_group(self, *args: Any, **kwargs: Any) -> ProcessGroup:
        """Reuses an earlier task's group, whose threads keep polling anyway. One task never gets a group twice."""
        request = repr((args, kwargs))
        self._asked[request] += 1
        key = request, self._asked[request]
        if key not in self._groups:
            self._groups[key] = self._new_group(*args, **kwargs)
        return self._groups[key]


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in values.items() if not name.startswith("__")}
    return {name: value.copy() if isinstance(value, (dict, list)) else value for name, value in own.items()}
