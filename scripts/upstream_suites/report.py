"""Compares the results with the plugin and those without it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from maintenance.markdown import table

from .results import FAILED, HUNG, PASSED, SKIPPED, UpstreamResult
from .session import Selection

Results = dict[str, UpstreamResult]
_VERDICTS = (PASSED, SKIPPED, FAILED, HUNG)
_HEADER = ("Area", "Cases", "Sampled", "Stock passes", "Skips", "Fails", "Hangs", "Run with the plugin", "Differ")


def differences(selection: Selection, stock: Results, patched: Results) -> list[str]:
    both = (test for test in selection.areas if test in stock and test in patched)
    return [test for test in both if patched[test].differs_from(stock[test])]


def report_lines(selection: Selection, stock: Results, patched: Results) -> Iterator[str]:
    differing = differences(selection, stock, patched)
    rows = []
    for area, cases in selection.cases.items():
        tests = {test for test, own in selection.areas.items() if own == area}
        verdicts = Counter(stock[test].verdict for test in tests & stock.keys())
        counts = (cases, len(tests), *(verdicts[each] for each in _VERDICTS), len(tests & patched.keys()))
        rows.append([area, *counts, len(tests.intersection(differing))])
    yield from table(_HEADER, rows)
    for test in differing:
        yield f"\n{test}"
        for side, results in (("without:", stock), ("with:   ", patched)):
            yield f"  {side} {results[test].verdict} {results[test].text}"
    of_stock, of_plugin = ([each[test] for test in selection.areas if test in each] for each in (stock, patched))
    yield from _tally("Files that cannot be imported", map(": ".join, selection.not_importable.items()))
    yield from _tally("Why tests skip on stock", (each.text for each in of_stock if each.verdict == SKIPPED))
    yield from _tally("Why tests fail on stock", (each.text for each in of_stock if each.verdict == FAILED))
    yield from _tally("What the plugin warns of", (text for each in of_plugin for text in each.warnings))


def _tally(title: str, texts: Iterable[str]) -> Iterator[str]:
    counts = Counter(re.sub(r"\b\d+\b", "N", text.partition("\n")[0])[:160] for text in texts)
    if counts:
        yield f"\n{title}:"
        yield from (f"{count:5} {text}" for text, count in counts.most_common())
