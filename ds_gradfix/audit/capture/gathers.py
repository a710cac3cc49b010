"""Reads the weights that ZeRO-3 hands to each module, in the forward, a recomputation and the backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from contextlib import ExitStack

from ...compat import gathering
from ...compat.hooks import Call, Hooks, points
from ...compat.hooks.calls import Fetch, FetchModule
from ...compat.optimizers.adapter import OptimizerAdapter
from ...utils.graph import current_backward
from ...utils.lazy import torch
from ...utils.tensors import are_stand_ins
from ...utils.types import Module, Tensor
from ..host import Host
from .weight_readings import WeightReadings
from .window import Window

PASSES = ("the forward", "a recomputation", "the backward")
_FORWARD, _RECOMPUTATION, _BACKWARD, _RELEASE, _RELEASE_IN_BACKWARD = range(5)
_MOST_WEIGHTS = 2048  # Each weight is read in two micro-batches, and in more while the readings are no more than these.
# An audited micro-batch may take so many operators. The gradient takes some for each weight, and a reading more.
_OPERATORS, _FOR_GRADIENT, _FOR_READING = 10_000, 12, 26
_FEWEST_WEIGHTS = 32


class Gathers:
    """It reads a module's first call in each pass, on the stream on which the module is about to read the same bytes.

    A weight counts as fresh only if it comes straight from a gather. hpZ gathers from copies that it takes of released
    weights, so a script's write can get into those. A gather from a copy of unknown origin is therefore not fresh.

    A model with many weights is read in shares, of which each micro-batch takes the next, beginning with `turn`.
    """

    def __init__(
        self, host: Host, window: Window, params: Collection[Tensor], known_copies: set[Tensor], turn: int
    ) -> None:
        self._host, self._window, self._known_copies, self._turn = host, window, known_copies, turn
        at_once = max(_FEWEST_WEIGHTS, (_OPERATORS - _FOR_GRADIENT * len(params)) // _FOR_READING)
        self.shares = max(1, -(-len(params) // at_once))
        self._share_of = {param: index * self.shares // len(params) for index, param in enumerate(params)}
        self.readings = WeightReadings(host.adapter)
        self.micro_batches = self.shares * max(2, _MOST_WEIGHTS // max(1, len(params)))
        self._calls: set[tuple[int, int, int, bool]] = set()
        self._fetched: list[tuple[dict[Tensor, bool], int]] = []
        # A method would make a cycle, which keeps the step's tensors until the collector runs.
        self._read_eagerly: Callable[..., None] = functools.partial(torch.compiler.disable(_read), self.readings)

    def hooks(self) -> Hooks:
        hooks = [points.PREPARE_MODULE.on(self._read_afterwards), points.FETCH_MODULE.on(self._around_fetch)]
        if any(map(gathering.uses_hpz, self._share_of)):
            hooks.append(points.RELEASE_MODULE.on(self._around_release))
        return hooks

    @property
    def has_missed_forwards(self) -> bool:
        """A compiled forward goes past the hooks, while its backward may not."""
        forwards, backwards = ({key for key, _, kind, _ in self._calls if kind == it} for it in (_FORWARD, _BACKWARD))
        return not forwards or not forwards >= backwards

    def _weights_to_read(self, module: Module, kind: int) -> list[Tensor]:
        call = id(module), self._window.backwards, kind, module.training
        is_traced = are_stand_ins()
        if self._window.backwards >= self.micro_batches or call in self._calls or is_traced:
            return []
        self._calls.add(call)
        share = (self._turn + self._window.backwards) % self.shares
        return [param for param in gathering.weights_of(module) if self._share_of.get(param) == share]

    def _freshness(self, fetch: Fetch, kind: int) -> dict[Tensor, bool]:
        return {
            param: gathering.is_yet_to_arrive(fetch.coordinator, param)
            and (param in self._known_copies or not gathering.has_hpz_copy(param))
            for param in self._weights_to_read(fetch.module, kind)
        }

    def _around_fetch(self, fetch: Fetch, adapter: OptimizerAdapter) -> object:
        kind = _BACKWARD if not fetch.is_forward else _FORWARD if current_backward() < 0 else _RECOMPUTATION
        if weights := self._host.run_local(self._freshness, fetch, kind):
            self._fetched.append((weights, self._window.backwards * len(PASSES) + kind))
        return fetch.proceed()

    def _read_afterwards(self, prepare: Call, adapter: OptimizerAdapter) -> object:
        self._fetched.clear()  # A fetch that has raised, or that the script has made, is not read.
        result = prepare.proceed()
        while self._fetched:
            self._host.run_local(self._read_eagerly, *self._fetched.pop())
        return result

    def _read_before_copy(self, module: Module) -> list[Tensor]:
        kind = _RELEASE if current_backward() < 0 else _RELEASE_IN_BACKWARD
        weights = [param for param in self._weights_to_read(module, kind) if not gathering.has_hpz_copy(param)]
        self._read_eagerly(dict.fromkeys(filter(gathering.is_gathered, weights), False), 0)
        return weights

    def _around_release(self, release: FetchModule, adapter: OptimizerAdapter) -> object:
        weights = self._host.run_local(self._read_before_copy, release.module)
        result = release.proceed()
        self._known_copies.update(filter(gathering.has_hpz_copy, weights or ()))
        return result


def _read(readings: WeightReadings, weights: dict[Tensor, bool], moment: int) -> None:
    modes = torch.utils._python_dispatch
    with ExitStack() as stack:
        # Selective checkpointing raises if a recomputation runs other operators than its forward did.
        while type(modes._get_current_dispatch_mode()).__name__.lstrip("_").startswith(("Caching", "Cached")):
            stack.enter_context(modes._pop_mode_temporarily())
        for param, is_fresh in weights.items():
            readings.read(param, moment, is_fresh)
