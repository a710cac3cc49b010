"""Tells an exception that the script has raised into our code from one that our code has caused."""

import signal
import traceback
from types import FrameType


def reraise_if_from_script(error: BaseException) -> None:
    """Raise the error again if the script's signal handler raised it. Call this first wherever an error is swallowed.

    A signal handler runs inside whatever code is under way, and may raise anything, even an OSError. We recognise it by
    its code or, since it may have uninstalled itself, by the interrupted frame that it receives as an argument.
    """
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code in handlers or _receives(frame, caller) for caller, frame in zip(frames, frames[1:])):
        raise error


def _code_of(handler: object) -> object:
    handler = getattr(handler, "func", handler)  # It may be a functools.partial.
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _receives(frame: FrameType, interrupted: FrameType) -> bool:
    values = (each for value in frame.f_locals.values() for each in (value if type(value) is tuple else (value,)))
    return any(value is interrupted for value in values)
