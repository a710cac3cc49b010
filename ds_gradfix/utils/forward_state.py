"""What a forward depends on besides its inputs, so that it can be run again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .lazy import accelerator, torch
from .types import Tensor


def _exchange_random_state(state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    earlier = torch.get_rng_state(), accelerator().get_rng_state()
    if state is not None:
        torch.set_rng_state(state[0])
        accelerator().set_rng_state(state[1])
    return earlier


class ForwardState:
    """Holds the random state and the autocast state from when it was made."""

    def __init__(self, device_type: str) -> None:
        from torch.utils.checkpoint import _get_autocast_kwargs  # The public getters differ between torch's versions.

        of_device, of_cpu = _get_autocast_kwargs(device_type)
        # A weight that is cast under no_grad must not stay in the cache, where it would never get a gradient.
        self._autocast = {**(of_device or of_cpu), "device_type": device_type, "cache_enabled": False}
        self.autocast_dtype = self._autocast["dtype"] if self._autocast["enabled"] else None
        self._random = _exchange_random_state()

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(**self._autocast)

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = _exchange_random_state(self._random)
        try:
            with self.autocast():
                yield
        finally:
            _exchange_random_state(now)
