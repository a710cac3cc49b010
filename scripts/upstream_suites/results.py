"""Keeps each test's result as soon as it is known, so that a run can be resumed."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from maintenance.fingerprint import fingerprint
from maintenance.releases import cache_folder

from ds_gradfix.verify.harness.outcome import Outcome, Problem, RankError, fails_as_stock

PASSED, SKIPPED, FAILED, HUNG = "passed", "skipped", "failed", "hung"
_LIBRARIES = ("deepspeed", "transformers", "accelerate", "torch")


class UpstreamResult(NamedTuple):
    verdict: str
    text: str = ""  # the error, or the reason to skip
    rank_errors: Sequence[Sequence[str]] = ()
    traceback: str = ""
    warnings: Sequence[str] = ()  # the plugin's
    cpu_seconds: float = 0.0

    def differs_from(self, stock: UpstreamResult) -> bool:
        """Two failures differ too, unless they are the same error."""
        if self.verdict == stock.verdict == FAILED:
            return not fails_as_stock(self._as_crash(), stock._as_crash())
        return self.verdict != stock.verdict

    def _as_crash(self) -> Outcome:
        return Outcome([Problem("crash", self.text)], rank_errors=[RankError(*each) for each in self.rank_errors])


def results_file(project: str, tests: Path, patched: bool) -> Path:
    """Stock's results last as long as the tests and the libraries do, and the plugin's as long as its code does too."""
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(tests.rglob("*.py")))).hexdigest()[:7]
    versions = "-".join(map(importlib.metadata.version, _LIBRARIES))
    name = f"plugin-{fingerprint()}" if patched else "stock"
    return cache_folder() / "upstream-tests" / "results" / f"{project}-{sources}-{versions}" / f"{name}.jsonl"


def read_results(path: Path) -> dict[str, UpstreamResult]:
    """A later line for a test replaces an earlier one. A line that an interrupt has cut short does not count."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    entries = (json.loads(line) for line in lines if line.endswith("\t"))
    return {entry.pop("test"): UpstreamResult(**entry) for entry in entries}


def add_result(path: Path, test: str, result: UpstreamResult) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        # JSON escapes every tab in a text, so this one marks a whole line.
        file.write(f"\n{json.dumps({'test': test, **result._asdict()})}\t")
