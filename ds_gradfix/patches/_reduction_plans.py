"""The orders in which the ranks have agreed to reduce their gradients under ZeRO-1/2."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..compat import parallel
from ..compat.optimizers.zero12 import Zero12Adapter
from ..utils import graph
from ..utils.types import Node, Tensor

_MOST_PLANS = 64  # A script may never train the same set of parameters twice, or never start a backward alike.
_MOST_REPEATS = 8  # A parameter's further gradients in one backward wait for its end.
_NEVER = 2**31 - 1


@dataclass
class Plan:
    """A sequence of turns. A parameter has one for each time that a backward brings it a gradient."""

    turns: list[Tensor] = field(default_factory=list)
    # These come from the graph of the backward that the plan was made in.
    plain_functions: frozenset[str] | None = None  # These custom functions are known to run no backward inside.
    function_count: int | None = None  # It is set only if some of them did.

    def study(self, root: Node | None, arrivals: Sequence[Tensor]) -> None:
        if root is not None:
            functions, leaves = graph.functions_and_leaves(root)
            if leaves.issuperset(arrivals):
                self.plain_functions = frozenset(functions)
            else:
                self.function_count = len(functions)

    def shows_every_parameter(self, root: Node | None) -> bool:
        """Whether a parameter that is not in this graph will get no gradient. A reentrant checkpoint hides its own."""
        known = self.plain_functions
        return root is not None and known is not None and known.issuperset(graph.functions_and_leaves(root)[0])

    def may_have_too_few_turns(self, root: Node | None) -> bool:
        """More reentrant checkpoints than before may reach a parameter again."""
        count = self.function_count
        return root is not None and count is not None and len(graph.functions_and_leaves(root)[0]) > count


@dataclass
class Plans:
    """The plans for one set of trainable parameters."""

    fixed: Plan | None = None  # It was the same on all ranks, and has one turn for each parameter.
    by_start: dict[int | None, Plan] = field(default_factory=dict)  # None is for ranks that start differently.

    def key_for(self, start: int | None) -> int | None:
        return start if start in self.by_start or len(self.by_start) < _MOST_PLANS else None


class Planner:
    """Keeps an engine's plans, and makes the collectives by which all its ranks come to the same ones."""

    def __init__(self, adapter: Zero12Adapter) -> None:
        self._engine = adapter.engine
        self._ids = [tuple(map(id, params)) for params in adapter.parameter_groups()]
        groups = enumerate(adapter.parameter_groups())
        self.group_of = {param: index for index, params in groups for param in params if param.numel()}
        known = [param for param in self._engine.model.parameters() if param in self.group_of]
        # A backward usually reaches the parameters in the reverse of the model's order.
        self.params = list(dict.fromkeys([*known, *self.group_of]))[::-1]
        self.number_of = {param: number for number, param in enumerate(self.params)}
        self._plans: dict[tuple[bool, ...], Plans] = {}

    def fits(self, adapter: Zero12Adapter) -> bool:
        """BAdam gives the wrapper other parameters in the middle of a training."""
        return [tuple(map(id, params)) for params in adapter.parameter_groups()] == self._ids

    def current_plans(self) -> Plans:
        trainable = tuple([param.requires_grad for param in self.params])
        if trainable not in self._plans and len(self._plans) == _MOST_PLANS:
            self._plans.clear()
        return self._plans.get(trainable) or self._plans.setdefault(trainable, Plans())

    def _digest(self, params: Sequence[Tensor]) -> int:
        return hash(tuple(map(self.number_of.__getitem__, params))) % _NEVER

    def agree_on(self, params: Sequence[Tensor]) -> int | None:
        """Returns a digest of the parameters if all ranks give the same ones."""
        digest = self._digest(params)
        highest, negated_lowest = parallel.max_over_replicas(self._engine, [digest, -digest])
        return digest if highest == -negated_lowest else None

    def trainable_anywhere(self) -> list[Tensor]:
        flags = parallel.max_over_replicas(self._engine, [param.requires_grad for param in self.params])
        return [param for param, flag in zip(self.params, flags) if flag]

    def compare(self, left_over: Sequence[bool], arrivals: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        """Returns the parameters that are left over on any rank, and whether the ranks' arrivals differ."""
        digest = self._digest(arrivals)
        *flags, highest, negated_lowest = parallel.max_over_replicas(self._engine, [*left_over, digest, -digest])
        return [param for param, flag in zip(self.params, flags) if flag], highest != -negated_lowest

    def merge(self, arrivals: Sequence[Tensor]) -> list[Tensor]:
        """Returns turns that fit all ranks' arrivals: each gradient goes where it has come earliest on any rank."""
        moments = [[-_NEVER] * _MOST_REPEATS for _ in self.params]  # They are negated, as the ranks take the maximum.
        counts: Counter[Tensor] = Counter()
        for moment, param in enumerate(arrivals):
            if counts[param] < _MOST_REPEATS:
                moments[self.number_of[param]][counts[param]] = -moment
            counts[param] += 1
        trainable, turns, latest = set(self.trainable_anywhere()), [], 0
        for param, row in zip(self.params, parallel.max_over_replicas(self._engine, moments)):
            own = [-moment for moment in row if moment != -_NEVER]
            latest = own[0] if own else latest
            # One that no rank has used, such as an idle expert, goes after its neighbour in the model.
            turns += [(moment, param) for moment in own or ([latest] if param in trainable else [])]
        return [param for _, param in sorted(turns, key=lambda turn: turn[0])]
