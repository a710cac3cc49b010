"""What `ds-gradfix check` prints about the files in a folder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..folders.evidence import Remark
from ..folders.report import FolderReport, ShowProgress
from ..folders.values import Progress
from ..terminal import fill, table
from ..utils.naming import grouped
from .output import redraw_progress

_NAMES_IN_FULL = 6


@contextmanager
def progress_line() -> Iterator[ShowProgress]:
    """Keeps one line up to date on a terminal, and erases it at the end."""

    def start(files: Sequence[Path]) -> Progress:
        total, done, shown = max(1, sum(path.stat().st_size for path in files if path.exists())), 0, -1

        def add(count: int) -> None:
            nonlocal done, shown
            done = min(total, done + count)
            if (tenths := 1000 * done // total) != shown:
                shown = tenths
                redraw_progress(f"Reading tensors: {tenths / 10:.1f}% of {total / 2**20:,.0f} MiB")

        add(0)
        return add

    try:
        yield start
    finally:
        redraw_progress("")


def verdict_of(report: FolderReport) -> str:
    evidence = report.evidence
    return evidence.verdict.upper() if evidence.findings else evidence.verdict


def sentence(remark: Remark, verbose: bool = False) -> str:
    if not (names := remark.tensors):
        return remark.text
    if verbose or len(names) <= _NAMES_IN_FULL:
        return f"{remark.text}: {', '.join(names)}."
    return f"{remark.text} ({len(names):,} tensors): {grouped(names)}."


def render_evidence(report: FolderReport, verbose: bool) -> list[str]:
    evidence, subject = report.evidence, report.name
    if evidence.equal is not None and report.checkpoint:
        subject += f" against {report.checkpoint.parent}"
    rows: list[Sequence[str]] = [(each.kind, sentence(each, verbose)) for each in evidence.findings]
    rows += [("checked", text) for text in evidence.checked]
    rows += [("not checked", sentence(each, verbose)) for each in evidence.not_checked]
    return [*fill(f"{subject}: {verdict_of(report)}").split("\n"), *table(rows, indent="  ", wrap=True)]
