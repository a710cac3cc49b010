"""Activation by DS_GRADFIX. This runs in every Python process of a job, so it uses the standard library only."""

from __future__ import annotations

import os
import sys

from .variable import OFF, VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec

_PATCHED_LIBRARIES = ("deepspeed", "transformers", "accelerate", "fairscale")


class _Tripwire:
    """Loads the plugin when somebody first looks for a library that it patches."""

    activate: Callable[[], None]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _PATCHED_LIBRARIES:
            return None
        import importlib.util

        disarm()
        self.activate()
        # The import system is part-way through sys.meta_path, and would miss the hook that was just added.
        return importlib.util.find_spec(name)


_TRIPWIRE = _Tripwire()


def honour_variable(activate: Callable[[], None]) -> None:
    """`activate` imports the rest of the plugin, and applies it."""
    if os.environ.get(VARIABLE, "").strip().lower() in OFF:
        return
    if any(name in sys.modules for name in _PATCHED_LIBRARIES):
        activate()
    elif not is_armed():
        _TRIPWIRE.activate = activate
        sys.meta_path.insert(0, _TRIPWIRE)


def is_armed() -> bool:
    return _TRIPWIRE in sys.meta_path


def disarm() -> None:
    # A new list, because an import that is under way may be iterating over the old one.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not _TRIPWIRE]
