"""What the watchers have in common."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..compat import parallel
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Hooks
from ..compat.lazy import torch
from ..facts import Run
from ..messages import logger
from ..settings import Settings

_PATTERNS_SHOWN = 6


class Watcher:
    """One per engine, made once the engine is built. Every rank must reach its collectives at the same step."""

    def __init__(self, optimizer: OptimizerAdapter, run: Run, settings: Settings) -> None:
        self.optimizer, self.run, self.settings = optimizer, run, settings

    def outer_hooks(self) -> Hooks:
        """These stand outside every patch."""
        return {}

    def inner_hooks(self) -> Hooks:
        """These see what DeepSpeed or the user's optimizer really gets."""
        return {}

    def detach(self) -> None:
        """Takes off any hooks that it has put on the model."""

    def names(self) -> dict[Any, str]:
        return {param: name for name, param in self.optimizer.engine.module.named_parameters()}

    def warn_for_stage(self, text: str) -> None:
        """Each pipeline stage knows only its own parameters, so its first rank speaks for it."""
        engine = self.optimizer.engine
        if parallel.speaks_for_stage(engine):
            logger.warning(f"Pipeline stage {engine.stage_id}: {text}" if self.run.pipeline else text)


def grouped(names: Iterable[str]) -> str:
    """Folds names that differ only in their numbers: "layers.*.lora_A.weight (32)"."""
    examples: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for name in names:
        pattern = re.sub(r"(?<![^.])\d+(?![^. ])", "*", name)
        examples.setdefault(pattern, name)
        counts[pattern] += 1
    parts = [examples[pattern] if count == 1 else f"{pattern} ({count})" for pattern, count in counts.items()]
    hidden = sum(list(counts.values())[_PATTERNS_SHOWN:])
    return ", ".join(parts[:_PATTERNS_SHOWN]) + (f" and {hidden} more" if hidden else "")


def describe_module(name: str, module: Any) -> str:
    return f"{name or 'the model'} ({type(module).__name__})"


def tensors_in(value: object) -> Iterator[Any]:
    """The floating-point tensors in a module's input or output."""
    if torch.is_tensor(value):
        if value.is_floating_point() and value.numel() and value.layout == torch.strided:  # type: ignore[attr-defined]
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def checksum(tensor: Any) -> Any:
    """Exact, so that one changed bit shows. Stays on the tensor's device."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    return tensor.detach().reshape(-1).view(integers).sum(dtype=torch.int64)


class ModelProbe:
    """Temporary hooks on a model, which heed only forwards that training will take a gradient of."""

    def __init__(self, model: Any) -> None:
        self.in_training_forward = False
        self.handles = [model.register_forward_pre_hook(self._enter), model.register_forward_hook(self._leave)]

    def _enter(self, model: Any, inputs: object) -> None:
        self.in_training_forward = model.training and torch.is_grad_enabled()

    def _leave(self, model: Any, inputs: object, output: object) -> None:
        self.in_training_forward = False

    def after_forward(self, name: str, module: Any, observe: Any) -> None:
        """Calls observe(name, module, inputs, output)."""

        def hook(module: Any, inputs: object, output: object) -> None:
            if not _is_compiling() and self.in_training_forward:
                observe(name, module, inputs, output)

        self.handles.append(module.register_forward_hook(hook, prepend=True))

    def remove(self) -> None:
        while self.handles:
            self.handles.pop().remove()


def _is_compiling() -> bool:
    return bool(getattr(getattr(torch, "compiler", None), "is_compiling", bool)())
