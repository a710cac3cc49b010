"""Keeps versions of transformers, accelerate and peft side by side in the cache, and selects a stack of them."""

from __future__ import annotations

import csv
import importlib.metadata
import re
import sys
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from ds_gradfix.versions import LibraryVersions

from .releases import cache_folder, install_aside, install_release, put_first_on_path

LIST = Path(__file__).resolve().parents[2] / "patches" / "stacks.csv"
OLD_STACKS = ("4.47.1", "4.38.2", "4.57.6")  # CI tests these, and starts them in this order.
# transformers refuses to be imported beside other versions of these. The value says whether one needs its dependencies.
_COMPANIONS = {"tokenizers": False, "numpy": False, "huggingface-hub": True}
# These are too new for an old transformers, which imports them if it finds them.
_HIDDEN = ("datasets", "kernels", "trl")


class Stack(NamedTuple):
    """One row of patches/stacks.csv: library versions that were current together."""

    transformers: str
    accelerate: str
    deepspeed: str
    peft: str

    def __str__(self) -> str:
        return f"{self.transformers}-{self.accelerate}-{self.deepspeed}"

    @property
    def library_versions(self) -> LibraryVersions:
        return LibraryVersions(self.transformers, self.accelerate)


def listed_stacks() -> list[Stack]:
    with LIST.open(newline="") as file:
        return [Stack(*row) for row in list(csv.reader(file))[1:]]


def find_stack(name: str) -> Stack:
    """Finds a stack by its whole name, or the first one with that version of transformers."""
    found = [each for each in listed_stacks() if name in (str(each), each.transformers)]
    if not found:
        raise ValueError(f"{name!r} is not a stack of {LIST.name}. Give one like {listed_stacks()[0]}.")
    return found[0]


def pinned_stacks() -> list[Stack]:
    """The old stacks that CI runs, and the newest."""
    return [*map(find_stack, OLD_STACKS), listed_stacks()[-1]]


def install_stack(stack: Stack) -> list[Path]:
    folders = [_library(f"{name}=={getattr(stack, name)}") for name in ("transformers", "accelerate", "peft")]
    (transformers,) = importlib.metadata.distributions(name="transformers", path=[str(folders[0])])
    for wanted in map(Requirement, transformers.requires or ()):
        name = wanted.name.replace("_", "-")
        if name in _COMPANIONS and not wanted.marker and importlib.metadata.version(name) not in wanted.specifier:
            upper_bounds = [str(each) for each in wanted.specifier if each.operator.startswith("<")]
            folders.append(_library(name + ",".join(upper_bounds), _COMPANIONS[name]))
    return [*folders, install_release(stack.deepspeed)]


def use_stack(stack: Stack) -> None:
    """Makes imports find this stack. Call it before any of its libraries is imported."""
    for folder in install_stack(stack):
        put_first_on_path(folder)
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]


def _library(requirement: str, with_dependencies: bool = False) -> Path:
    name = re.sub(r"[^\w.]+", "-", requirement.replace("<", "-below-"))
    return install_aside(cache_folder() / "libraries" / name, requirement, with_dependencies=with_dependencies)
