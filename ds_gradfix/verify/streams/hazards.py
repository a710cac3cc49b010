"""What the checker reports, and how it finds the source line to blame."""

import functools
import os
import sys
from types import FrameType
from typing import NamedTuple

CONFLICT, REUSE = "conflict", "reuse"

# Frames in these files only pass a call on, so they are never blamed.
_PLUMBING = ("/torch/", "/deepspeed/comm/", "/deepspeed/utils/nvtx.py", "/contextlib.py", "/typing_extensions.py")
_MODEL_FILES = ("hazards.py", "clocks.py", "memory.py", "device.py", "kernels.py", "collectives.py", "accelerator.py")


class Site(NamedTuple):
    action: str
    stream: str
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        file = self.file.rpartition("/deepspeed/")[2] if "/deepspeed/" in self.file else os.path.basename(self.file)
        return f"{self.action} on {self.stream} at {file}:{self.line} ({self.function})"


class Hazard(NamedTuple):
    kind: str
    first: Site  # in the host's order
    second: Site

    def __str__(self) -> str:
        if self.kind == REUSE:
            return f"{self.first} may find its memory reused after the {self.second}"
        return f"{self.first} is not ordered with {self.second}"


def here(action: str, stream: str) -> Site:
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:  # This is one of torch's own threads.
        return Site(action, stream, "unknown", 0, "unknown")
    return Site(action, stream, frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


@functools.cache
def _is_plumbing(file: str) -> bool:
    folder, name = os.path.split(file)
    return any(part in file for part in _PLUMBING) or (folder == os.path.dirname(__file__) and name in _MODEL_FILES)
