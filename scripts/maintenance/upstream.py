"""DeepSpeed's own fixes of silently wrong training, and what the plugin does about each."""

from __future__ import annotations

import csv
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ds_gradfix.patches import PATCHES, WITH_PAGES

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "upstream.md"
LIMITS = ROOT / "docs" / "limits.md"
MARK = "<!-- Everything below is written by scripts/matrix.py, from patches/upstream.csv. -->\n"


class Fix(NamedTuple):
    pull_request: str
    link: str
    first_fixed: str
    defect: str
    outcome: str  # repaired, named, caught or limit
    by: str  # a patch, a test of tests/audit/test_upstream_rows.py, or for a limit the reason

    @property
    def source(self) -> str:
        return f"[{self.pull_request}]({self.link})" if self.link else self.pull_request


def read_fixes() -> list[Fix]:
    with (ROOT / "patches" / "upstream.csv").open(newline="", encoding="utf-8") as file:
        return [Fix(**row) for row in csv.DictReader(file)]


def _handling(fix: Fix) -> str:
    if fix.outcome == "caught":
        return "caught in the run"
    unmeasured = any(patch.name == fix.by and not patch.on_cpu for patch in PATCHES)
    name = f"[{fix.by}](../patches/{fix.by}.md)" if fix.by in WITH_PAGES else f"`{fix.by}`"
    return f"{fix.outcome}: {name}" + ", not reproduced" * unmeasured


def render() -> dict[Path, str]:
    """Each page, with its table written anew below the mark."""
    fixes = read_fixes()
    counts = Counter(fix.outcome for fix in fixes)
    covered = [
        f"Of the {len(fixes)} fixes, {counts['repaired']} are repaired, {counts['named']} are named, and "
        f"{counts['caught']} are caught in the run. [The other {counts['limit']}](limits.md#upstreams-fixes-that-are-"
        "not-covered) are not covered.",
        "",
        "| Pull request | Defect | The plugin |",
        "|---|---|---|",
        *(f"| {fix.source} | {fix.defect} | {_handling(fix)} |" for fix in fixes if fix.outcome != "limit"),
    ]
    left = [
        "| Pull request | Fixed in | Defect | Why it is not covered |",
        "|---|---|---|---|",
        *(f"| {fix.source} | {fix.first_fixed} | {fix.defect} | {fix.by} |" for fix in fixes if fix.outcome == "limit"),
    ]
    return {
        page: page.read_text(encoding="utf-8").partition(MARK)[0] + "\n".join([MARK, *lines, ""])
        for page, lines in ((PAGE, covered), (LIMITS, left))
    }
