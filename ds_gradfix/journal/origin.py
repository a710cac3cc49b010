"""The file beside a checkpoint that says which journal it belongs to. It is what tells a resume from another job."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..compat.checkpoints import save_load
from ..utils.side_files import read_beside, write_beside
from .format import FILE_NAME

NAME = "ds_gradfix_journal.json"


class Origin(NamedTuple):
    job: str
    file: str  # This is the file's name in the journal's folder.
    step: int  # It shows whether a run without a journal has saved over the checkpoint since.


def write_origins(folder: Path, origins: Sequence[Origin | None]) -> None:
    """Takes one origin for each model, and None for a model without a journal."""
    if any(origins):
        write_beside(folder / NAME, {"journals": [each and each._asdict() for each in origins]})


def read_origins(folder: Path) -> list[Origin | None]:
    return read_beside(save_load.side_file(folder, NAME), _checked, "so the journal goes on in a file of its own") or []


def _checked(content: dict[str, Any]) -> list[Origin | None]:
    origins = [
        None if each is None else Origin(str(each["job"]), each["file"], each["step"]) for each in content["journals"]
    ]
    if not all(FILE_NAME.fullmatch(each.file) for each in origins if each):
        raise ValueError("it names no journal")
    return origins
