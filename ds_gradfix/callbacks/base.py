"""What the watchers have in common. Above all, one that fails on any rank steps aside, and training goes on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from .. import messages
from ..compat import parallel
from ..compat.hooks.call import Call
from ..compat.hooks.points import Hooks
from ..compat.optimizers.adapter import OptimizerAdapter
from ..interrupts import reraise_if_scripts
from ..run_info import Run
from ..settings import Settings
from ..step import Listener, Phase

if TYPE_CHECKING:
    from typing_extensions import Concatenate, ParamSpec

    from ..compat.engine import Engine

    Arguments = ParamSpec("Arguments")

Result = TypeVar("Result")
CallType = TypeVar("CallType", bound=Call)


class _FailedElsewhere(Exception):
    """Leaves a meeting in which another rank has reported a failure."""


class Callback:
    """One per engine, made once the engine is built.

    Whatever reads the model or a tensor runs through `attempt`, and whatever communicates through `meet`. The code
    outside those two only counts steps, and decides from what all ranks know alike whether a meeting is due. That
    excludes any step or load that a rank has taken apart from the others, and so the engine's own count of steps.
    """

    subject: ClassVar[str]  # for the message about its failure
    spans_all_ranks: ClassVar[bool] = True  # or only within the data-parallel group

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        self.adapter, self.run, self.settings = adapter, run, settings
        self._stopped = False  # on this rank
        self._stopped_everywhere = False
        # A hook with nothing to do still costs time in every step. So one may be left out, and asked for again.
        self.renew_hooks: Callable[[], None] = lambda: None

    def start(self) -> None:
        """Takes its first look at the model."""

    def listeners(self) -> Mapping[Phase, Listener]:
        """What it does as a step reaches each phase."""
        return {}

    def outer_hooks(self) -> Hooks:
        """These stand outside every patch."""
        return ()

    def inner_hooks(self) -> Hooks:
        """These see what DeepSpeed or the user's optimizer really gets."""
        return ()

    def detach(self) -> None:
        """Takes off any hooks that it has put on the model, and lets go of what it holds."""

    def run_local(
        self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result | None:
        """Work on this rank alone. None if it fails, or if something has failed before."""
        if self._stopped:
            return None
        try:
            return work(*args, **kwargs)
        except _FailedElsewhere:
            pass
        except Exception as error:
            reraise_if_scripts(error)
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')[:200]}"
            self.warn_from_here(
                f"{self.subject} failed on rank {parallel.own_rank()}, and is off ({cause}). Training goes on."
            )
        self._stop()
        return None

    def observing(
        self, before: Callable[[CallType], object], after: Callable[[CallType], object] | None = None
    ) -> Callable[[CallType, OptimizerAdapter], object]:
        """A hook that only looks."""

        def hook(call: CallType, adapter: OptimizerAdapter) -> object:
            self.run_local(before, call)
            result = call.proceed()
            if after is not None:
                self.run_local(after, call)
            return result

        return hook

    def run_collective(self, confer: Callable[[], Result]) -> Result | None:
        """Work on all ranks, whose collectives go through `exchange`. None on every rank if it fails on one.

        A rank that fails, or failed earlier, goes straight to the closing vote. That meets the others' next one.
        Nothing is done where the other ranks are not known to be in the same call.
        """
        if not self.adapter.ranks_are_together:
            return None
        result = self.run_local(confer)
        return None if self._vote_to_stop() else result

    def exchange(
        self,
        collective: Callable[Concatenate[Engine, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """collective(engine, *args), if every rank has come this far. Its arguments are plain, finished data."""
        with parallel.after_vote(self._leave_if_any_has_failed):
            return collective(self.adapter.engine, *args, **kwargs)

    def _leave_if_any_has_failed(self) -> None:
        if self._vote_to_stop():
            raise _FailedElsewhere

    def _vote_to_stop(self) -> bool:
        engine = self.adapter.engine
        if not self._stopped_everywhere:
            vote = parallel.on_any_rank if self.spans_all_ranks else parallel.on_any_replica
            self._stopped_everywhere = vote(engine, self._stopped)
        if self._stopped_everywhere:
            self._stop()
        return self._stopped_everywhere

    def _stop(self) -> None:
        self._stopped = True
        self.detach()

    def names(self) -> dict[Any, str]:
        return {param: name for name, param in self.adapter.engine.model.named_parameters()}

    def warn(self, text: str) -> None:
        self.adapter.engine.warn(text)

    def warn_from_here(self, text: str) -> None:
        messages.say(logging.WARNING, self.adapter.engine.signed(text))

    def warn_for_stage(self, text: str) -> None:
        """Each pipeline stage knows only its own parameters, so its first rank speaks for it."""
        engine = self.adapter.engine
        if parallel.speaks_for_stage(engine):
            self.warn_from_here(f"Pipeline stage {engine.pipeline_stage}: {text}" if self.run.pipeline else text)
