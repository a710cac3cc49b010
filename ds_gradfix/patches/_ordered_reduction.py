"""Hands one backward's gradients to ZeRO-1/2 in an order that is the same on all ranks."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

from ..compat.optimizers.zero12 import Zero12Adapter
from ..errors import GradfixError
from ..terminal import inert
from ..utils import graph
from ..utils.types import Node, Tensor
from ._held_gradients import ReducedGradients, WaitingGradients
from ._reduction_plans import Plan, Planner


class OrderedReduction:
    """Lasts from a backward's first gradient to ZeRO's epilogue. A gradient waits for its turn in a plan, and a turn
    without a gradient is filled with zeros.

    - While a plan is being made, the ranks compare each gradient's parameter. As long as they agree, the plan is
      stock's order. Once they differ, the remaining parameters go in the reverse of the model's order.
    - A plan on which all agreed, and that has one turn for each trainable parameter, is fixed. Every rank can follow it
      without a word to the others, whichever path it takes.
    - Any other plan is open. The ranks then compare how the backward starts, to pick a plan, and at its end reduce the
      gradients that have had no turn.
    """

    def __init__(self, adapter: Zero12Adapter, planner: Planner, root: Node | None, first: Tensor | None) -> None:
        self._adapter, self._planner, self.root = adapter, planner, root
        self._plans = planner.current_plans()
        self.is_open = self._plans.fixed is None
        self._start = self._plans.key_for(planner.agree_on(self._at_start(first))) if self.is_open else None
        known = self._plans.fixed or self._plans.by_start.get(self._start)
        self._plan, self._is_new = known or Plan(), known is None
        self._ranks_agree = self._is_new and self._start is not None
        if self._is_new and not self._ranks_agree:
            self._plan.turns = planner.trainable_anywhere()
        self._waits_for_end = not self.is_open and self._plan.may_have_too_few_turns(root)
        self._turn = 0
        self._arrivals: list[Tensor] = []
        self._unmatched: Counter[Tensor] = Counter()  # These arrivals have not had their turn.
        self._sent: set[int] = set()  # It holds ids, since a tensor hashes in Python.
        self._waiting, self.reduced = WaitingGradients(adapter), ReducedGradients()
        self.is_sending = self.is_finished = self.stock_would_fail = False

    def passes_straight(self, param: Tensor) -> bool:
        """Takes a gradient that has just arrived. Returns whether ZeRO can have it now, as in an ordinary step."""
        turns = self._plan.turns
        if self._ranks_agree and (not self._arrivals or self._compare_next([param])):
            turns.append(param)
        self._arrivals.append(param)
        is_next = self._turn < len(turns) and turns[self._turn] is param
        if is_next and not (self._unmatched or self._waits_for_end or id(param) in self._sent):
            self._turn += 1
            self._sent.add(id(param))
            return True
        if not (self.is_open or param.requires_grad or any(each is param for each in turns)):
            return True  # It was frozen in the middle of the step, and still has a gradient.
        self._hold(param)
        return False

    def take_over(self, params: list[Tensor]) -> None:
        """Lets gradients arrive again that were kept from ZeRO when they came."""
        for param in params:
            self._adapter.queue_for_reduction(param, self._planner.group_of[param])

    def note_missing(self, param: Tensor) -> None:
        """Autograd has reached the parameter, and has no gradient for it."""
        if not self._ranks_agree and id(param) not in self._sent:
            self._unmatched[param] += 1

    def finish(self) -> None:
        agreed = self._ranks_agree and (not self._arrivals or self._compare_next([]))
        while self._turn < len(self._plan.turns):
            self._take_turn()
        if self.is_open:
            flags = list(map(self._is_left_over, self._planner.params))
            left_over, differ = self._planner.compare(flags, self._arrivals)
            self.stock_would_fail |= differ
            for param in left_over:
                self._send(param)
            if self._is_new:
                self._keep_plan(agreed)
        self.is_finished = True

    def abandon(self) -> None:
        """After an exception, each gradient is where stock would have left it."""
        self.reduced.put_back(self._adapter)
        for param in list(self._waiting.on_host):
            self._waiting.make_ready(param)

    def _at_start(self, first: Tensor | None) -> list[Tensor]:
        """Returns what tells one kind of backward from another. ZeRO-1 may have all its gradients by now."""
        held = () if self._adapter.frees_gradients else self._planner.params
        return [] if first is None else [first, *(each for each in held if self._adapter.gradient_of(each) is not None)]

    def _compare_next(self, params: list[Tensor]) -> bool:
        self._ranks_agree = self._planner.agree_on(params) is not None
        if not self._ranks_agree:
            self._plan.turns += [it for it in self._planner.trainable_anywhere() if id(it) not in self._sent]
        return self._ranks_agree

    def _keep_plan(self, agreed: bool) -> None:
        plan, planner = self._plan, self._planner
        plan.study(self.root, self._arrivals)
        if not agreed:
            plan.turns = planner.merge(self._arrivals)
        planned = set(plan.turns)
        is_whole = len(planned) == len(plan.turns) and planned.issuperset(planner.trainable_anywhere())
        if agreed and is_whole and not self._plans.by_start:
            self._plans.fixed = plan
        else:
            self._plans.by_start[self._start] = plan

    def _hold(self, param: Tensor) -> None:
        self._unmatched[param] += 1
        self.stock_would_fail |= id(param) in self._sent
        self._adapter.usage.stand_ins.discard(id(param))
        if not self._is_in_bucket(param):  # There, autograd has already added the new gradient to the earlier one.
            if id(param) in self._sent and not self.is_open:
                raise GradfixError(self._explain_surplus(param))
            self._waiting.add(param)
        turns = self._plan.turns
        while self._turn < len(turns) and not self._waits_for_end and self._can_take(turns[self._turn]):
            self._take_turn()
        self._waiting.make_room(param)

    def _can_take(self, param: Tensor) -> bool:
        if self._unmatched[param]:
            return True
        if graph.current_backward() < 0 or not self._adapter.is_complete(param) or graph.backward_reaches(param):
            return False
        # Under an open plan, a gradient that comes after all is reduced at the end.
        return self._graph_shows_all or (self.is_open and self._waiting.are_too_many)

    @cached_property
    def _graph_shows_all(self) -> bool:
        return self._plan.shows_every_parameter(self.root)

    def _take_turn(self) -> None:
        param = self._plan.turns[self._turn]
        self._turn += 1
        arrivals = self._unmatched.pop(param, 0)
        if arrivals > 1:
            self._unmatched[param] = arrivals - 1
        elif not arrivals and not self._adapter.frees_gradients:
            self.stock_would_fail |= self._is_left_over(param)  # Stock forgets the sum of earlier micro-batches.
        self._send(param)

    def _send(self, param: Tensor) -> None:
        if self._is_in_bucket(param):
            return
        self._waiting.make_ready(param)
        self._sent.add(id(param))
        self.is_sending = True
        try:
            self._adapter.queue_for_reduction(param, self._planner.group_of[param])
        finally:
            self.is_sending = False

    def _is_in_bucket(self, param: Tensor) -> bool:
        return id(param) in self._sent and not self._adapter.was_reduced(param)

    def _is_left_over(self, param: Tensor) -> bool:
        has_gradient = param in self._waiting.on_host or self._adapter.gradient_of(param) is not None
        return has_gradient and not self._is_in_bucket(param)

    def _explain_surplus(self, param: Tensor) -> str:
        names: dict[Tensor, str] = {each: name for name, each in self._adapter.engine.model.named_parameters()}
        return (
            f"This backward reaches {inert(names.get(param, 'a parameter'))} a second time, after ZeRO has already "
            "reduced its gradient. The first backward did not, so the other ranks do not expect that. "
            "Use activation checkpointing with use_reentrant=False."
        )
