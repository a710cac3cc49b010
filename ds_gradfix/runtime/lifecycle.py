"""apply() and unapply()."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from .. import messages, startup
from ..compat import adapters
from ..compat.hooks.points import ENGINE
from ..compat.hooks.process import ProcessHook
from ..errors import GradfixError, SettingsError
from ..integrations import INTEGRATION_NAMES, INTEGRATIONS, Integration
from ..patches import PATCH_NAMES
from ..settings import Settings, load_settings
from ..versions import OLDEST_RELEASE, is_too_old
from .builder import Builder
from .dispatch import Function
from .integration_host import IntegrationHost, why_disabled
from .process_hooks import ProcessHooks
from .replacements import Replacements
from .state import EngineState


class Activation:
    """Everything between one apply() and the next unapply()."""

    def __init__(self) -> None:
        self.arguments: dict[str, object] = {}
        self.settings = Settings()
        self.builder: Builder | None = None
        self.process_hooks = ProcessHooks()
        self.problem: str | None = None  # It says why DeepSpeed was left stock.
        self.fatal = False  # Building an engine then raises the problem.
        self.integrated: dict[str, str | None] = {}  # It maps each installed integration to its problem, if any.
        self._undo: list[Replacements] = []
        self._too_early: list[Callable[[], None]] = []  # These hooks wait for an engine.

    def start(self) -> None:
        self._when_imported("deepspeed", self._patch_deepspeed)
        self._when_imported("deepspeed.launcher.runner", lambda it: adapters.forward_variables(it, startup.VARIABLE))
        for integration in INTEGRATIONS:
            self._when_imported(integration.module, functools.partial(self._integrate, integration))

    def stop(self) -> None:
        if self.builder is not None:
            self.builder.release_engines()
        self.process_hooks.keep_on(set())
        while self._undo:
            self._undo.pop().undo()

    def _when_imported(self, name: str, action: Callable[[Any], None]) -> None:
        # wrapt cannot take a hook back, so one from an earlier activation does nothing.
        wrapt.register_post_import_hook(lambda module: action(module) if current is self else None, name)

    def _all_or_nothing(self, install: Callable[[Replacements], None]) -> Exception | None:
        """Never raises: that would break the import under way, and a second try would succeed unpatched."""
        replacements = Replacements()
        try:
            install(replacements)
        except Exception as error:
            replacements.undo()
            return error
        self._undo.append(replacements)
        return None

    def _patch_deepspeed(self, deepspeed: Any) -> None:
        if self.problem is None:
            self.problem = self._try_patching(adapters.running_release())
            self.fatal = self.settings.strict
        if self.problem is None:
            return self.follow_settings()
        if self.fatal:
            self._all_or_nothing(self._refuse_engines)
        else:
            messages.warn(self.problem)

    def _try_patching(self, release: str) -> str | None:
        if is_too_old(release):
            return f"DeepSpeed {release} is too old to patch, and runs stock. Upgrade to {OLDEST_RELEASE} or later."
        error = self._all_or_nothing(self._wrap_points)
        if error is None:
            return None
        return f"DeepSpeed {release} could not be patched, and runs stock ({error!r}). Use a tested release."

    def _wrap_points(self, replacements: Replacements) -> None:
        builder = Builder(replacements, self._settings_for_engine, self.process_hooks.contexts)
        builder.installer.install()
        self.builder = builder

    def follow_settings(self) -> None:
        """Brings the hooks on the whole process in line with the settings, if DeepSpeed is patched by now."""
        for patch in self.process_hooks.follow(self.settings) if self.builder else ():
            for hook in patch.process_hooks:
                self._when_imported(hook.point.target.module, functools.partial(self._hook_process, patch.name, hook))

    def _hook_process(self, name: str, hook: ProcessHook, module: Any, may_wait: bool = True) -> None:
        if may_wait and not hook.point.target.exists():  # A module that is importing DeepSpeed is still half built.
            self._too_early.append(functools.partial(self._hook_process, name, hook, module, may_wait=False))
        elif error := self._all_or_nothing(functools.partial(self.process_hooks.install, name, hook)):
            messages.warn(f"Could not hook into {module.__name__} ({error!r}), so {name} does not act there.")

    def _refuse_engines(self, replacements: Replacements) -> None:
        def refuse(original: Function) -> Function:
            def __init__(*args: Any, **kwargs: Any) -> None:
                if replacements.live:
                    raise GradfixError(self.problem)
                original(*args, **kwargs)

            return __init__

        target = ENGINE.method("__init__")
        replacements.wrap(target.module, target.path, refuse)

    def _integrate(self, integration: Integration, module: Any) -> None:
        def install(replacements: Replacements) -> None:
            host = IntegrationHost(integration, replacements, lambda: self.settings, self._follow_facts)
            integration.install(module, host)

        error = self._all_or_nothing(install)
        problem = f"Could not hook into {module.__name__} ({error!r}), so {integration.name} is off." if error else None
        self.integrated[integration.name] = problem
        if problem and not self.settings.strict and why_disabled(integration, self.settings) is None:
            messages.warn(problem)

    def _follow_facts(self, state: EngineState) -> None:
        if self.builder is not None:
            self.builder.follow_facts(state)

    def insist_on_integrations(self) -> None:
        """With strict, raises for a failed integration. An import must not raise, so apply() and engines call this."""
        for each in INTEGRATIONS if self.settings.strict else ():
            if (problem := self.integrated.get(each.name)) and why_disabled(each, self.settings) is None:
                messages.warn_or_raise(f"{problem} To do without it, set disable={each.name}.", strict=True)

    def _settings_for_engine(self) -> Settings:
        while self._too_early:
            self._too_early.pop(0)()
        self.insist_on_integrations()
        return self.settings


current: Activation | None = None


def read_settings(arguments: Mapping[str, object]) -> Settings:
    return load_settings(arguments, os.environ, PATCH_NAMES, INTEGRATION_NAMES)


def apply(**settings: object) -> None:
    """Installs the patches, now or when deepspeed is imported. Call it before deepspeed.initialize().

    Settings: disable, enable, grad_norm, max_skipped_steps, audit_every, strict, observe, layer_norms_every,
    skip_spikes, journal, capture. Each falls back on its DS_GRADFIX_<NAME> variable. A repeated call keeps earlier
    settings, and adds its own for engines built later.
    """
    global current
    arguments = {**(current.arguments if current else {}), **settings}
    loaded = read_settings(arguments)
    startup.disarm()
    if current is not None and current.problem is not None:
        unapply()  # The new settings may solve the problem.
    fresh = current is None
    current = current or Activation()
    current.arguments, current.settings = arguments, loaded
    if fresh:
        current.start()
    else:
        current.follow_settings()
    if current.fatal and current.problem and "deepspeed" in sys.modules:
        raise GradfixError(current.problem)
    current.insist_on_integrations()


def apply_from_environment() -> None:
    """Runs inside somebody's import, so an error waits until an engine is built."""
    global current
    try:
        apply()
    except SettingsError as error:
        current = Activation()
        current.problem, current.fatal = str(error), True
        current.start()
    except GradfixError:
        pass  # apply() has already arranged for engines to raise it.


def unapply() -> None:
    """Restores every method that is still ours. Engines run stock from their next step."""
    global current
    startup.disarm()
    if current is not None:
        current.stop()
        current = None
