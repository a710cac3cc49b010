"""Turns the plugin on if DS_GRADFIX is set. It runs in every Python process, so it uses only the standard library."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec

VARIABLE = "DS_GRADFIX"
ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off", "")
_PATCHED_LIBRARIES = ("deepspeed", "transformers", "accelerate", "fairscale")


class _ActivateOnImport:
    """An import finder that loads the plugin when a library that it patches is first looked for, and then leaves."""

    activate: Callable[[], None]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _PATCHED_LIBRARIES:
            return None
        import importlib.util

        disarm()
        self.activate()
        # The import system is part-way through sys.meta_path, and would miss the hook that was just added.
        return importlib.util.find_spec(name)


_FINDER = _ActivateOnImport()


def activate_if_asked(activate: Callable[[], None]) -> None:
    """If the variable is on, call `activate` now or on the first import of a library that the plugin patches."""
    if os.environ.get(VARIABLE, "").strip().lower() in OFF:
        return
    if any(name in sys.modules for name in _PATCHED_LIBRARIES):
        activate()
    elif not is_armed():
        _FINDER.activate = activate
        sys.meta_path.insert(0, _FINDER)


def is_armed() -> bool:
    """Whether the plugin is waiting for the first import of a library that it patches."""
    return _FINDER in sys.meta_path


def disarm() -> None:
    # The list is replaced, because an import that is under way may be iterating over the old one.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not _FINDER]
