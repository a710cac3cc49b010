"""Runs the hooks that patches put on the whole process."""

import functools
from dataclasses import replace
from types import MethodType
from typing import Any

from ..compat import adapters
from ..compat.hooks.call import HookContext, run_chain
from ..compat.hooks.process import ProcessHook
from ..patches import Patch
from ..plan import patches_for_any_run
from ..settings import Settings
from .dispatch import Function
from .replacements import Replacements


class ProcessHooks:
    """Only a patch that is on has its targets wrapped. If a later apply() turns it off, the wrappers pass through."""

    def __init__(self) -> None:
        self.contexts: dict[str, HookContext] = {}
        self._on: set[str] = set()

    def follow(self, settings: Settings) -> list[Patch]:
        """Returns the patches that are on for the first time, whose hooks are yet to be installed."""
        allowed = patches_for_any_run(adapters.running_release(), replace(settings, observe=False))
        on = [each for each in allowed if each.process_hooks and (each.observes or not settings.observe)]
        new = [each for each in on if each.name not in self.contexts]
        for patch in on:
            self.contexts.setdefault(patch.name, HookContext(patch.name, settings)).settings = settings
        self.keep_on({patch.name for patch in on})
        return new

    def keep_on(self, names: set[str]) -> None:
        for name in self._on - names:
            self.contexts[name].while_on.close()
        self._on = names

    def install(self, name: str, hook: ProcessHook, replacements: Replacements) -> None:
        target, chain = hook.point.target, ((hook.function, self.contexts[name]),)

        def make(original: Function) -> Function:
            @functools.wraps(original)
            def dispatch(*args: Any, **kwargs: Any) -> Any:
                if not (replacements.live and name in self._on):
                    return original(*args, **kwargs)
                if not target.is_method:
                    return run_chain(hook.point.call, chain, None, original, args, kwargs)
                return run_chain(hook.point.call, chain, args[0], MethodType(original, args[0]), args[1:], kwargs)

            dispatch.__module__ = target.module  # pickle looks a function up there, and must find this one.
            return dispatch

        if not target.optional or target.exists():
            replacements.wrap(target.module, target.path, make)
