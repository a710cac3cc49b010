"""Replaces attributes of other people's classes and modules, and takes the replacements back."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

_INHERITED = object()


class Replacements:
    def __init__(self) -> None:
        self.live = True  # Once this is False, a replacement that could not be taken back must pass through.
        self._made: list[tuple[Any, str, object, object]] = []

    def wrap(self, module: Any, path: str, make: Callable[[Any], object]) -> None:
        """Replaces `path` in `module` with make(what is there now)."""
        owner, name, _ = wrapt.resolve_path(module, path)
        before = vars(owner).get(name, _INHERITED)
        # getattr resolves somebody else's descriptor the way a caller would.
        ours = make(getattr(owner, name))
        wrapt.apply_patch(owner, name, ours)
        self._made.append((owner, name, before, ours))

    def wrap_everywhere(self, module: Any, name: str, make: Callable[[Any], object]) -> None:
        """Replaces a function also in each module that has already imported it under that name."""
        stock = wrapt.resolve_path(module, name)[2]
        ours = make(stock)
        for each in list(sys.modules.values()):
            # Any other way to look would make a lazy module load itself.
            if issubclass(type(each), ModuleType) and object.__getattribute__(each, "__dict__").get(name) is stock:
                self.wrap(each, name, lambda _: ours)

    def undo(self) -> None:
        """Restores what is still ours. Where somebody has wrapped it since, their wrapper stays."""
        self.live = False
        while self._made:
            owner, name, before, ours = self._made.pop()
            if vars(owner).get(name) is not ours:
                continue
            if before is _INHERITED:
                delattr(owner, name)
            else:
                wrapt.apply_patch(owner, name, before)
