"""What a forward depends on besides its inputs, so that it can be run again."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .lazy import accelerator, torch


def _exchange_random_state(state: tuple[Any, ...] | None = None) -> tuple[Any, ...]:
    """Layer drop and SpecAugment draw from Python's and NumPy's generators."""
    import numpy

    earlier = torch.get_rng_state(), accelerator().get_rng_state(), random.getstate(), numpy.random.get_state(False)
    if state is not None:
        torch.set_rng_state(state[0])
        accelerator().set_rng_state(state[1])
        random.setstate(state[2])
        numpy.random.set_state(state[3])
    return earlier


class ForwardState:
    """Holds the random state and the autocast state from when it was made."""

    def __init__(self, device_type: str) -> None:
        from torch.utils.checkpoint import _get_autocast_kwargs  # The public getters differ between torch's versions.

        of_device, of_cpu = _get_autocast_kwargs(device_type)
        # A weight that is cast under no_grad must not stay in the cache, where it would never get a gradient.
        self._autocast = {**(of_device or of_cpu), "device_type": device_type, "cache_enabled": False}
        self.autocast_dtype = self._autocast["dtype"] if self._autocast["enabled"] else None
        self.random = _exchange_random_state()

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(**self._autocast)

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = _exchange_random_state(self.random)
        try:
            with self.autocast():
                yield
        finally:
            _exchange_random_state(now)
