"""Streams a journal's records. Where a run went back to an earlier step, only what it did last counts."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import GradfixError
from .format import FIELDS, VERSION, Record, file_name

_BEGINNING = re.compile(rb'"type":\s*"(start|resume)"')
_STEP = re.compile(rb'"type":\s*"step"')
_ROW_WIDTHS = {"layers": 3, "fingerprints": 17}


class JournalError(GradfixError):
    """It names the file, and the line if there is one."""


def journals_in(place: str) -> dict[int, Path]:
    """By engine. `place` is a journal's folder, or one of its files."""
    path = Path(place)
    if path.is_file():
        return {1: path}
    if not path.is_dir():
        raise JournalError(f"{place} does not exist. Give the folder that the run had as its journal setting.")
    names = (re.fullmatch(r"engine-(\d+)\.jsonl", each.name) for each in path.glob("engine-*"))
    if not (numbers := sorted(int(name[1]) for name in names if name)):
        raise JournalError(f"{place} has no {file_name(1)}. Run with DS_GRADFIX=1 and DS_GRADFIX_JOURNAL={place}.")
    return {number: path / file_name(number) for number in numbers}


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_torn = False  # a kill has cut its last line short
        self.repeated_steps = 0  # those that a later start or resume has replaced, once all has been read
        self.start: Record = {}  # the latest
        self._first_steps: list[float] = []  # after each start or resume
        for number, line in self._lines():
            if _BEGINNING.search(line, 0, 40) or not self.start:
                record = self._parse(number, line)
                if not self.start and record["type"] != "start":
                    raise self._damaged(number, "a journal begins with a start record")
                self.start = record if record["type"] == "start" else self.start
                self._first_steps.append(math.inf)
            elif self._first_steps[-1] == math.inf and _STEP.search(line, 0, 40):
                self._first_steps[-1] = self._parse(number, line)["step"]
        if not self.start:
            raise JournalError(f"{path} is empty.")

    def __iter__(self) -> Iterator[Record]:
        part, end, self.repeated_steps = 0, math.inf, 0
        for number, line in self._lines():
            record = self._parse(number, line)
            if record["type"] in ("start", "resume"):
                part += 1
                end = min(self._first_steps[part:], default=math.inf)
                yield record
            elif record["type"] in FIELDS and record["step"] < end:
                yield record
            else:
                self.repeated_steps += record["type"] == "step"

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        try:
            with self.path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if line.endswith(b"\n") or _is_whole(line):
                        yield from [(number, line)] * bool(line.strip())
                    else:
                        self.is_torn = True
        except OSError as error:
            raise JournalError(f"{self.path} cannot be read ({error.strerror}).") from None

    def _damaged(self, number: int, why: str) -> JournalError:
        return JournalError(f"{self.path}, line {number}, is damaged: {why}.")

    def _parse(self, number: int, line: bytes) -> Record:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise self._damaged(number, f"it is not JSON ({getattr(error, 'msg', type(error).__name__)})") from None
        if not isinstance(record, dict) or not isinstance(kind := record.get("type"), str):
            raise self._damaged(number, "it is not a record with a type")
        if kind == "start" and record.get("version") != VERSION:
            found = ascii(record.get("version"))[:20]
            raise JournalError(f"{self.path}, line {number}, has version {found}, and this release reads {VERSION}.")
        for key, types in FIELDS.get(kind, {}).items():
            if not isinstance(record.get(key, ...), types):
                raise self._damaged(number, f"the {kind} record has no usable {key}")
        if not _has_usable_parts(kind, record):
            raise self._damaged(number, f"a part of the {kind} record is missing, or of another type")
        return record


def _is_whole(line: bytes) -> bool:
    """An editor may have dropped the last newline."""
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_list_of(values: Any, kinds: type | tuple[type, ...], length: int | None = None) -> bool:
    return isinstance(values, list) and length in (None, len(values)) and all(isinstance(it, kinds) for it in values)


def _has_usable_parts(kind: str, record: Record) -> bool:
    numbers = (int, float, type(None))
    if kind == "step":
        return isinstance(record.get("spike"), numbers) and _is_list_of(record.get("changed_by") or [], str)
    if kind == "start":
        facts = {"precision": str, "ranks": int, "accumulation_steps": int}
        has_facts = all(isinstance(record["run"].get(key), wanted) for key, wanted in facts.items())
        return has_facts and all(_is_list_of(names, str) for names in record["patches"].values())
    if kind == "audit":
        findings = record["findings"]
        return _is_list_of(findings, dict) and all(isinstance(each.get("text"), str) for each in findings)
    if kind == "layers":
        return all(_is_list_of(row, numbers, _ROW_WIDTHS[kind]) for row in record["norms"].values())
    if kind == "fingerprints":
        tensors = list(record["tensors"].values())
        rows = (each.get(key) for each in tensors for key in ("gradient", "weight", "update"))
        has_rows = _is_list_of(tensors, dict) and all(_is_list_of(row, numbers, _ROW_WIDTHS[kind]) for row in rows)
        return has_rows and (record["data"] is None or _is_list_of(record["data"], numbers, 4))
    return True


def name_run(start: Record) -> str:
    run, release = start["run"], start["releases"].get("deepspeed")
    backend = f"DeepSpeed {release}, stage {run.get('stage')}" if release else "plain PyTorch"
    observes = isinstance(start.get("settings"), dict) and start["settings"].get("observe") and release
    ranks = f"{run['ranks']} rank{'s' * (run['ranks'] != 1)}"
    return f"{run.get('model')}, {backend}{' (stock, observed)' if observes else ''}, {run['precision']}, {ranks}"
