"""Lists DeepSpeed's own fixes of silently wrong training, and what the plugin does about each."""

from __future__ import annotations

import csv
from collections import Counter
from typing import NamedTuple

from ds_gradfix.patches import PATCHES, WITH_PAGES

from .markdown import table
from .results import ROOT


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
    name = f"[{fix.by}]({fix.by}.md)" if fix.by in WITH_PAGES else f"`{fix.by}`"
    if any(patch.name == fix.by and not patch.on_cpu for patch in PATCHES):
        return f"{fix.outcome}: {name}, not reproduced"
    return f"{fix.outcome}: {name}"


def page_lines() -> list[str]:
    fixes = read_fixes()
    counts = Counter(fix.outcome for fix in fixes)
    return [
        "# DeepSpeed's own fixes",
        "",
        "<!-- Written by scripts/matrix.py from upstream.csv. -->",
        "",
        f"Of DeepSpeed's {len(fixes)} fixes of silently wrong training, {counts['repaired']} are repaired, "
        f"{counts['named']} are named, and {counts['caught']} are caught in the run. "
        f"[The other {counts['limit']}](#not-covered) are not covered.",
        "",
        "## Covered",
        "",
        *table(
            ["Pull request", "Defect", "The plugin"],
            ([fix.source, fix.defect, _handling(fix)] for fix in fixes if fix.outcome != "limit"),
        ),
        "",
        "## Not covered",
        "",
        *table(
            ["Pull request", "Fixed in", "Defect", "Why it is not covered"],
            ([fix.source, fix.first_fixed, fix.defect, fix.by] for fix in fixes if fix.outcome == "limit"),
        ),
    ]
