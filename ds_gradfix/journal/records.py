"""Turns a line into a record that the report and the diff can rely on, or says what is wrong with it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from .format import MAX_COUNT, MAX_DEPTH, MAX_DIGITS, MAX_NAME_LENGTH, MAX_NUMBER, VERSION, Record

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
_ABSENT = object()


class BadLine(Exception):
    """Its text continues a sentence whose subject is the line."""


class NotJson(BadLine):
    """The line is not JSON, perhaps because a kill has cut it short."""


def _is_count(value: Any) -> bool:
    if type(value) is int and value > MAX_COUNT:
        raise BadLine(f"has a count above the limit of {MAX_COUNT:,}")
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    """A number that is not finite is stored as None."""
    if type(value) not in (int, float):
        return value is None
    if not abs(value) <= MAX_NUMBER:
        raise BadLine(f"has a number that is not within the limit of {MAX_NUMBER:g}")
    return True


def _is_name(value: Any) -> bool:
    if isinstance(value, str) and len(value) > MAX_NAME_LENGTH:
        raise BadLine(f"has a name that is longer than the limit of {MAX_NAME_LENGTH:,} characters")
    return isinstance(value, str)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


Check = Callable[[Any], bool]


def _or_none(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _optional(check: Check) -> Check:
    return lambda value: value is _ABSENT or value is None or check(value)


def _list_of(check: Check, length: int | None = None) -> Check:
    return lambda value: isinstance(value, list) and length in (None, len(value)) and all(map(check, value))


def _by_name(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(_is_name, value)) and all(map(check, value.values()))


def _having(**checks: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(it(value.get(key, _ABSENT)) for key, it in checks.items())


_FINGERPRINT = _list_of(_is_number, 17)
# The readers rely on these fields. Other keys, and other types of record, are passed over.
FIELDS: dict[str, dict[str, Check]] = {
    "start": {
        "job": _optional(_is_name),
        "time": _optional(_is_name),
        "releases": _having(deepspeed=_optional(_is_name)),
        "settings": _optional(_having()),
        "run": _having(
            model=_optional(_is_name),
            stage=_optional(_is_count),
            precision=_is_name,
            ranks=_is_count,
            accumulation_steps=_is_count,
        ),
        "patches": _by_name(_list_of(_is_name)),
        "config": _optional(_having()),
    },
    "resume": {"step": _is_count},
    "step": {
        "step": _is_count,
        **dict.fromkeys(("grad_norm_pre_clip", "grad_norm_post_clip", "rate", "clip_limit"), _is_number),
        "skip_reason": _or_none(_is_name),
        "spike": _optional(_is_number),
        "changed_by": _optional(_list_of(_is_name)),
    },
    "layers": {"step": _is_count, "norms": _by_name(_list_of(_is_number, 3))},
    "fingerprints": {
        "step": _is_count,
        "data": _or_none(_list_of(_is_number, 4)),
        "loss": _optional(_list_of(lambda value: value is not None and _is_number(value), 2)),
        "groups": _optional(_list_of(_having(settings=_by_name(_is_number), parameters=_list_of(_is_name)))),
        "tensors": _by_name(_having(gradient=_FINGERPRINT, weight=_FINGERPRINT, update=_FINGERPRINT)),
    },
    "audit": {"step": _is_count, "findings": _list_of(_having(text=_is_text)), "not_judged": _by_name(lambda _: True)},
    "incident": {"step": _is_count, "verdict": _is_name, "text": _is_text},
    "warning": {"step": _is_count, "text": _is_text},
}


def _integer(digits: str) -> int:
    """Python takes quadratic time to parse a long integer."""
    if len(digits) > MAX_DIGITS:
        raise BadLine(f"has an integer that is longer than the limit of {MAX_DIGITS} digits")
    return int(digits)


_DECODER = json.JSONDecoder(parse_int=_integer)


def parse(line: bytes) -> Record:
    try:
        record = _DECODER.decode(line.decode().removeprefix("\ufeff"))
    except RecursionError:
        raise BadLine(_TOO_DEEP) from None
    except ValueError as error:
        raise NotJson(f"is damaged: it is not JSON in UTF-8 ({getattr(error, 'msg', 'bad bytes')})") from None
    if not isinstance(record, dict) or not isinstance(kind := record.get("type"), str):
        raise BadLine("is damaged: it is not a record with a type")
    if line.count(b"[") + line.count(b"{") > MAX_DEPTH and _is_too_deep(record):
        raise BadLine(_TOO_DEEP)
    if kind == "start" and record.get("version") != VERSION:
        raise BadLine(f"has version {ascii(record.get('version'))[:20]}, and this release reads {VERSION}")
    for key, is_usable in FIELDS.get(kind, {}).items():
        if not is_usable(record.get(key, _ABSENT)):
            raise BadLine(f"is damaged: the {kind} record has no usable {key}")
    return record


def _is_too_deep(record: Record) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        members: Iterable[Any] = (it for each in level for it in (each.values() if type(each) is dict else each))
        level = [each for each in members if isinstance(each, (dict, list))]
    return bool(level)
