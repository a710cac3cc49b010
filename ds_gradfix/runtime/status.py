"""Answers a script's questions: what each patch is doing, and what the latest step and audit have shown."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import startup
from ..audit import AuditRecord
from ..compat import adapters
from ..errors import GradfixError
from ..integrations import INTEGRATIONS, Integration
from ..patches import remark_on_crashes
from ..plan import Decision, PatchState, plan, uniform_plan
from ..settings import Settings
from ..step import History, Incident, LayerNorms, StepRecord
from ..terminal import fill, table
from ..version import __version__
from ..versions import OLDEST_RELEASE, LibraryVersions, is_too_old
from . import lifecycle
from .integration_host import why_disabled
from .state import EngineState, count_times_acted, state_of


@dataclass(frozen=True)
class PatchStatus:
    state: str
    reason: str
    times_acted: int


@dataclass(frozen=True)
class IntegrationStatus:
    state: str
    reason: str


def _unsupported(title: str, entries: Mapping[str, PatchStatus | IntegrationStatus]) -> list[str]:
    return [f"{title}: {name}. {it.reason}" for name, it in entries.items() if it.state == PatchState.UNSUPPORTED]


@dataclass(frozen=True)
class Status:
    """Prints as a summary. to_dict() gives plain data."""

    version: str
    deepspeed: str | None
    applied: bool
    settings: Settings
    patches: dict[str, PatchStatus]
    integrations: dict[str, IntegrationStatus] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *(fill(line, "  ", "    ") for line in self._summary())])

    def _headline(self) -> str:
        switch = "on" if self.applied else "off (call ds_gradfix.apply() or set DS_GRADFIX=1)"
        return f"ds_gradfix {self.version}, DeepSpeed {self.deepspeed or 'not installed'}: {switch}"

    def _summary(self) -> Iterator[str]:
        """Leaves out what the reader cannot act on. The table and the dict are complete."""
        states = [each.state for each in self.patches.values()]
        if len(reasons := {each.reason for each in self.patches.values()}) == 1:
            yield f"No patch is on: {reasons.pop()}"
        elif PatchState.PENDING in states:
            yield "No engine has been built. `ds-gradfix check CONFIG` says which repairs a run needs."
        else:
            yield from _unsupported("NOT repaired", self.patches)
        yield from _unsupported("NOT hooked", self.integrations)
        if acted := [f"{name} ({each.times_acted:,}x)" for name, each in self.patches.items() if each.times_acted]:
            yield f"Made a difference: {', '.join(acted)}."
        elif PatchState.ACTIVE in states:
            yield "No repair is known to have changed the training so far."
        if self.settings.disable:
            yield f"Disabled: {', '.join(self.settings.disable)}."
        yield from remark_on_crashes([name for name, each in self.patches.items() if each.times_acted])
        if self.settings.observe:
            yield "observe is on, so nothing is repaired."
        yield "For each patch's state and reason: status().table(), or `ds-gradfix status --verbose`."

    def table(self) -> str:
        """List every patch and integration, with its state and the reason for it."""
        rows = [self._headline(), "", ("patch", "state", "acted", "why")]
        rows += [(name, each.state, str(each.times_acted), each.reason) for name, each in self.patches.items()]
        rows += ["", ("integration", "state", "", "why")]
        rows += [(name, each.state, "", each.reason) for name, each in self.integrations.items()]
        return "\n".join(table(rows, wrap=True))


def installed_release() -> str | None:
    """This avoids importing DeepSpeed, which takes seconds."""
    if "deepspeed" in sys.modules:
        return adapters.running_release()
    return _installed_version("deepspeed")


def installed_libraries() -> LibraryVersions:
    return LibraryVersions(*map(_installed_version, LibraryVersions._fields))


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def status(engine: Any = None) -> Status:
    """Returns the status of `engine`, or else of the latest engine that trains, or else of the installed release."""
    activation, release = lifecycle.current, installed_release()
    applied = activation is not None or startup.is_armed()
    if engine is None and activation is not None and activation.builder is not None:
        engine = activation.builder.latest()
    state = state_of(engine)
    source = state or activation
    settings = source.settings if source else lifecycle.read_settings({})

    decisions: list[Decision]
    if state is not None:
        decisions = state.decisions
    elif activation is not None and activation.problem is not None:
        decisions = uniform_plan(PatchState.UNSUPPORTED, activation.problem)
    elif engine is not None:
        decisions = uniform_plan(PatchState.DISABLED, "this is not an engine that was built with the plugin on")
    elif release is None:
        decisions = uniform_plan(PatchState.PENDING, "DeepSpeed is not installed")
    elif is_too_old(release):
        decisions = uniform_plan(PatchState.UNSUPPORTED, f"needs DeepSpeed {OLDEST_RELEASE} or later")
    else:
        decisions = plan(release, None, settings, installed_libraries())

    acted = count_times_acted(state.contexts if state else {}, activation.process_hooks.contexts if activation else {})
    patches = {
        each.patch.name: PatchStatus(each.state.value, each.reason, acted[each.patch.name]) for each in decisions
    }
    integrations = {each.name: _integration_status(each, activation, settings) for each in INTEGRATIONS}
    return Status(__version__, release, applied, settings, patches, integrations)


def _integration_status(
    integration: Integration, activation: lifecycle.Activation | None, settings: Settings
) -> IntegrationStatus:
    if reason := why_disabled(integration, activation.settings if activation else settings):
        return IntegrationStatus(PatchState.DISABLED.value, reason)
    if activation is None or integration.name not in activation.integrated:
        library = integration.module.partition(".")[0]
        return IntegrationStatus(PatchState.PENDING.value, f"waits for {library} to be used. {integration.summary}")
    problem = activation.integrated[integration.name]
    state = PatchState.UNSUPPORTED if problem else PatchState.ACTIVE
    return IntegrationStatus(state.value, problem or integration.summary)


def last_step(engine: Any) -> StepRecord | None:
    """The engine's latest optimizer step, or None before the first."""
    return _history_of(engine).last


def last_audit(engine: Any) -> AuditRecord | None:
    """The engine's latest audit, of a step or of a load, or None before the first. The same on every rank."""
    audit = _patched_state(engine).audit
    return None if audit is None else audit.last


def last_incident(engine: Any) -> Incident | None:
    """The verdict on the engine's latest step with a NaN or an inf, or None. The same on every rank."""
    return _history_of(engine).incident


def layer_norms(engine: Any) -> dict[str, LayerNorms] | None:
    """Each parameter's norms in the latest step that `layer_norms_every` measured, or None. The same on every rank."""
    return _history_of(engine).layer_norms


def _history_of(engine: Any) -> History:
    adapter = _patched_state(engine).adapter
    assert adapter is not None
    return adapter.history


def _patched_state(engine: Any) -> EngineState:
    state = state_of(engine)
    if state is None or not state.callbacks:
        raise GradfixError(
            f"This {type(engine).__name__} is not a patched DeepSpeed engine. Call ds_gradfix.apply() before "
            "deepspeed.initialize(), and pass the engine (in Trainer: trainer.model_wrapped). "
            "ds_gradfix.status(engine) says more."
        )
    return state
