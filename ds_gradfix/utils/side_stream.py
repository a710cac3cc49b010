"""Random numbers that follow from the script's seed, and leave its generators where they are."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from .lazy import accelerator, torch


class SideStream:
    """A seed is made of the generators' state, and of the number of seeds that were taken since that last changed."""

    def __init__(self) -> None:
        self._state, self._taken = b"", 0

    def follow(self, device: torch.device, own: torch.Generator | None = None) -> list[torch.Generator]:
        """Returns the generators that an initialiser may draw from, and starts afresh if they have moved."""
        generators = [torch.default_generator, *([own] if own is not None else [])]
        if device.type not in ("cpu", "meta"):
            generators.append(accelerator().default_generator(device.index))
        state = b"".join(bytes(each.get_state().tolist()) for each in generators)
        if state != self._state:
            self._state, self._taken = state, 0
        return generators

    def next_seed(self, rank: int) -> int:
        self._taken += 1
        return int(hashlib.sha256(self._state + f"{self._taken} {rank}".encode()).hexdigest()[:15], 16)


@contextmanager
def seeded(generators: list[torch.Generator], seed: int) -> Iterator[None]:
    states = [each.get_state() for each in generators]
    try:
        for each in generators:
            each.manual_seed(seed)
        yield
    finally:
        for each, state in zip(generators, states):
            each.set_state(state)
