"""The base of all callbacks. One that fails on any rank turns itself off, and training goes on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from .. import messages
from ..compat import parallel
from ..compat.engine import Engine
from ..compat.hooks import Hooks
from ..compat.hooks.call import Call, HookContext
from ..compat.optimizers.adapter import OptimizerAdapter
from ..interrupts import reraise_if_from_script
from ..plan import Decision
from ..run_info import Run
from ..settings import Settings
from ..step import Listener, Phase
from ..utils.lazy import torch
from ..utils.types import Arguments, Concatenate, Tensor

Result = TypeVar("Result")
CallType = TypeVar("CallType", bound=Call)
Sibling = TypeVar("Sibling", bound="Callback")
RunLocal = Callable[..., Any]  # This is `run_local`, as it is handed to a helper.


class FailedElsewhere(Exception):
    """Turns an observer off without a warning, because another rank or callback has given one."""


class Observer:
    """The part of a callback that needs no DeepSpeed engine: it keeps a failure away from the training.

    It is on until some work fails. It then warns once, detaches, and stays off on this rank.
    """

    subject: ClassVar[str]  # The warning calls it this.
    is_off = False

    def detach(self) -> None:
        """Removes any hooks that it has put on the model, and frees what it holds."""

    def run_local(
        self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result | None:
        """Runs work that needs no other rank. Returns None if that fails, or if the observer is off."""
        if self.is_off:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self.turn_off(error)
        return None

    def turn_off(self, error: Exception) -> None:
        reraise_if_from_script(error)
        if not (self.is_off or isinstance(error, FailedElsewhere)):
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')[:200]}"
            distributed = torch.distributed
            rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
            self.warn_from_here(f"{self.subject} failed on rank {rank}, and is off ({cause}). Training goes on.")
        self.is_off = True
        self.detach()

    def warn_from_here(self, text: str) -> None:
        """Warns from this rank, even if it is not the first."""
        messages.say(logging.WARNING, text)


class Host(NamedTuple):
    """What the runtime shows to the callbacks of one engine."""

    callbacks: Sequence[Callback]
    decisions: Sequence[Decision]  # This is the plan at the start.
    contexts: Mapping[str, HookContext]  # Each owner of hooks has one.
    renew_hooks: Callable[[], None]
    times_acted: Callable[[], Mapping[str, int]]  # It lists only the patches that have made a difference.


class Callback(Observer):
    """Observes one engine through hooks and step listeners. It is made once the engine is built.

    Code that reads the model or a tensor must go through `run_local`, and code that communicates through
    `run_collective`. The rest runs even after a failure. It may only count steps, and decide from what all ranks know
    alike whether a collective is due. The engine's count of steps is no such fact, as a rank may step or load alone.
    """

    spans_all_ranks: ClassVar[bool] = True  # If False, its collectives stay within the data-parallel group.
    host: Host  # The runtime sets it before `start`.

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        self.adapter, self.run, self.settings = adapter, run, settings
        self._is_off_everywhere = False
        self._has_met_stop = False

    @staticmethod
    def is_wanted(settings: Settings) -> bool:
        """A callback that the settings do not want is never made."""
        return True

    def start(self) -> None:
        """Runs once, through `run_local`, when all of the engine's callbacks exist."""

    def listeners(self) -> Mapping[Phase, Listener]:
        return {}

    def outer_hooks(self) -> Hooks:
        """These run outside every patch."""
        return ()

    def inner_hooks(self) -> Hooks:
        """These run inside every patch, and see what DeepSpeed or the user's optimizer really gets."""
        return ()

    def renew_hooks(self) -> None:
        """Has the runtime ask for the hooks again. Even an idle hook costs time, so offer only those with work."""
        self.host.renew_hooks()

    def sibling(self, kind: type[Sibling]) -> Sibling:
        """Returns another callback of this engine. The settings must want that one."""
        return next(each for each in self.host.callbacks if isinstance(each, kind))

    def observing(
        self, before: Callable[[CallType], object], after: Callable[[CallType], object] | None = None
    ) -> Callable[[CallType, OptimizerAdapter], object]:
        """Makes a hook that runs local work before and after the call."""

        def hook(call: CallType, adapter: OptimizerAdapter) -> object:
            self.run_local(before, call)
            result = call.proceed()
            if after is not None:
                self.run_local(after, call)
            return result

        return hook

    def observing_result(
        self, after: Callable[[CallType, Any], object]
    ) -> Callable[[CallType, OptimizerAdapter], object]:
        """Makes a hook that runs local work on the call and on what DeepSpeed has returned."""

        def hook(call: CallType, adapter: OptimizerAdapter) -> object:
            result = call.proceed()
            self.run_local(after, call, result)
            return result

        return hook

    def run_collective(self, work: Callable[[], Result]) -> Result | None:
        """Runs work whose collectives go through `exchange`. If it fails on one rank, it returns None on all.

        The ranks vote on failure before each collective, and at the end. A rank that is off goes straight to the last
        vote, which pairs with the others' next one. Nothing runs unless all ranks are known to be in the same call.
        """
        if not self.adapter.ranks_are_together:
            return None
        result = self.run_local(work)
        return None if self._vote_on_failure() else result

    def holds_on_any_rank(self, condition: Callable[[], bool]) -> bool:
        """Takes one collective, where `run_collective` would take three. A rank that is off votes no."""
        return self.adapter.ranks_are_together and self._vote(bool(self.run_local(condition)))

    def exchange(
        self,
        collective: Callable[Concatenate[Engine, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Calls collective(engine, *args) if every rank has come this far. Pass it only plain, finished data."""
        with parallel.after_vote(self._leave_if_any_has_failed):
            return collective(self.adapter.engine, *args, **kwargs)

    def _leave_if_any_has_failed(self) -> None:
        if self._vote_on_failure():
            raise FailedElsewhere

    def _vote(self, condition: bool) -> bool:
        vote = parallel.on_any_rank if self.spans_all_ranks else parallel.on_any_replica
        return vote(self.adapter.engine, condition)

    def _vote_on_failure(self) -> bool:
        if not self._is_off_everywhere:
            self._is_off_everywhere = self._vote(self.is_off)
        if self._is_off_everywhere:
            self.is_off = True
            self.detach()
        return self._is_off_everywhere

    def names(self) -> dict[Tensor, str]:
        return {param: name for name, param in self.adapter.engine.model.named_parameters()}

    def warn(self, text: str) -> None:
        self.adapter.engine.warn(text)

    def warn_from_here(self, text: str) -> None:
        super().warn_from_here(self.adapter.engine.signed(text))

    def warn_for_stage(self, text: str) -> None:
        """Each pipeline stage knows only its own parameters, so its first rank speaks for it."""
        engine = self.adapter.engine
        if parallel.speaks_for_stage(engine):
            self.warn_from_here(f"Pipeline stage {engine.pipeline_stage}: {text}" if self.run.pipeline else text)

    def stop_now(self, name: str, cause: str | None) -> None:
        """Acts on the first cause that it is given. It raises, so keep it out of `run_local`."""
        if cause and not self._has_met_stop:
            self._has_met_stop = True
            self.adapter.engine.stop_or_warn(name, cause, self.settings)
            self.adapter.engine.raise_if_stopped()

    def stop_for_stage(self, name: str, cause: str) -> None:
        """Every rank of the stage must call this. It does not raise, so it can be part of local work."""
        if not self.adapter.engine.stop(name, cause, self.settings):
            self.warn_for_stage(self.settings.word_stop(name, cause))


def is_worth_reporting(count: int) -> bool:
    """Warnings of one kind thin out: the 1st, 2nd, 4th, 8th and so on are shown."""
    return count & (count - 1) == 0
