"""Renders the generated pages from the patches' declarations and the results."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from ds_gradfix.patches import CRASHES, NOTICES_AND_STOPS, PATCHES, WITH_PAGES, Affected, Patch
from ds_gradfix.patches.patch import ONLY_EXPLAINED
from ds_gradfix.run_info import Harm
from ds_gradfix.verify.harness.outcome import LOUD
from ds_gradfix.versions import within

from . import upstream
from .markdown import table
from .matrix import (
    COULD_NOT_RUN,
    FAILED,
    NOT_AFFECTED,
    NOT_MEASURED,
    OF_DEEPSPEED,
    OF_FRAMEWORKS,
    REPAIRED,
    REPORTED,
    cell,
)
from .results import CONTROL, ROOT, STAMP, Matrix

_MARK = "<!-- Written by scripts/matrix.py from the patches' declarations and results/. -->"
_SIGNS = {REPAIRED: "●", NOT_AFFECTED: "·", COULD_NOT_RUN: "?", NOT_MEASURED: "-", FAILED: "✗", REPORTED: "■"}


def ranges_of(declared: Patch | Affected) -> str:
    return " or ".join(f"`{each}`" for each in declared.libraries or declared.releases)


def _where(patch: Patch) -> str:
    return "<br>".join(f"{ranges_of(each)}: {each.condition}" for each in patch.affects)


def _effect(patch: Patch) -> str:
    return f"**Crash:** {patch.summary}" if patch.harm is Harm.CRASH else patch.summary


def _row(patch: Patch) -> list[str]:
    effect = _effect(patch) + ("" if patch.repairs else " **Reported only.**")
    if patch.only_explains:
        effect += f" **Not repaired.** {ONLY_EXPLAINED}"
    if patch.turns_off:
        effect += f" **The plugin turns `{patch.turns_off.key}` off.**"
    name = f"[{patch.name}]({patch.name}.md)" if patch.name in WITH_PAGES else f"`{patch.name}`"
    return [name, effect, _where(patch)]


def _notice_row(patch: Patch) -> list[str]:
    unmeasured = (
        ""
        if patch.on_cpu
        else " It needs GPUs or a compiled kernel, so its releases are inferred from upstream, not measured."
    )
    stops = " **The plugin stops the run.**" if patch.stops else ""
    return [f"`{patch.name}`", _effect(patch) + stops + unmeasured, _where(patch), patch.workaround]


def _crash_row(patch: Patch) -> list[str]:
    only = f", if {patch.precondition}" if patch.precondition else ""
    return [f"`{patch.name}`", patch.summary, _where(patch) + only, patch.workaround]


def _totals(matrix: Matrix, kind: str) -> list[str]:
    rows = [row for results in matrix.values() for row in results.values()]
    stamp = json.loads(STAMP.read_bytes())
    return [
        f"There are {len(rows):,} results on {len(matrix)} {kind}. Stock is silently wrong in "
        f"{sum(row.stock.verdict == 'wrong' for row in rows):,} of them, and the patched run in "
        f"{sum(row.patched == 'wrong' for row in rows):,}. Stock crashes or hangs in "
        f"{sum(row.stock.verdict in LOUD for row in rows):,}, and the patched run in "
        f"{sum(row.patched in LOUD for row in rows):,}.",
        f"Every patched run was measured with ds_gradfix {stamp['version']} at commit {stamp['commit']}, or later.",
    ]


def _changes_by_release(matrix: Matrix) -> Iterator[list[str]]:
    above: list[str] = []
    for target, rows in matrix.items():
        cells = {name: cell(target, rows, name) for name in (*(each.name for each in OF_DEEPSPEED), CONTROL)}
        declared = {each.name for each in OF_DEEPSPEED if within(target.release, *each.releases)}
        wrong = [
            f"{name} ({FAILED})" if found == FAILED else name
            for name, found in cells.items()
            if (name in declared if found in (COULD_NOT_RUN, NOT_MEASURED) else found != NOT_AFFECTED)
        ]
        new, gone = [each for each in wrong if each not in above], [each for each in above if each not in wrong]
        yield [str(target), ", ".join(new), ", ".join(gone)]
        above = wrong


def _patches_page(matrix: Matrix) -> list[str]:
    own = [patch for patch in PATCHES if not patch.libraries and patch not in NOTICES_AND_STOPS]
    of_frameworks = [patch for patch in PATCHES if patch.libraries and patch not in NOTICES_AND_STOPS]
    return [
        "# Patches",
        "",
        _MARK,
        "",
        "`ds-gradfix check CONFIG` picks from these tables what concerns your release and your run.",
        "",
        *table(["Patch", "Without it", "Releases and runs"], map(_row, own)),
        "",
        "## Between a framework and DeepSpeed",
        "",
        "These are measured on [stacks of versions](stacks.md).",
        "",
        *table(["Patch", "Without it", "Libraries and runs"], (_row(patch) for patch in of_frameworks)),
        "",
        "## Named, and not repaired",
        "",
        "A run that meets one of these is stopped. Where the row does not say so, the result is not wrong,",
        "and there is only a warning. `disable=NAME` turns either off.",
        "",
        *table(["Name", "What happens", "Releases and runs", "What to do"], map(_notice_row, NOTICES_AND_STOPS)),
        "",
        "## Crashes that are explained",
        "",
        "The plugin [adds the cause and the way round it](../docs/limits.md#crashes-that-are-left-as-they-are) to",
        "DeepSpeed's own exception. The converter's errors get no such note.",
        "",
        *table(["Name", "Cause", "Releases and runs", "What to do"], (_crash_row(each.patch) for each in CRASHES)),
        "",
        "## What is wrong on my release",
        "",
        "The first row lists all that is wrong on the newest release, and each further row says how its release",
        "differs from the one above. Where stock cannot run a scenario, or a new one is not measured yet, the declared",
        "range stands in. [Internals](../docs/internals.md#the-proofs) has the method.",
        "",
        *_totals(matrix, "releases"),
        "",
        *table(["Release", "Also wrong here", "No longer wrong here"], _changes_by_release(matrix)),
    ]


def _stacks_page(matrix: Matrix) -> list[str]:
    columns = [(patch.name, each.name) for patch in OF_FRAMEWORKS for each in patch.affects]
    titles = [f"{name} ({affected})" if affected else name for name, affected in columns]
    rows = (
        [*str(target).split("-"), *(_SIGNS[cell(target, results, *column)] for column in columns)]
        for target, results in matrix.items()
    )
    return [
        "# The matrix of stacks",
        "",
        _MARK,
        "",
        "Here are the [patches between a framework and DeepSpeed](README.md#between-a-framework-and-deepspeed)",
        "that each set of versions needs. [Internals](../docs/internals.md#the-proofs) has the method.",
        "",
        *_totals(matrix, "stacks"),
        "",
        ", ".join(f"`{sign}` {text}" for text, sign in _SIGNS.items()) + ".",
        "",
        *table(["transformers", "accelerate", "DeepSpeed", *titles], rows),
    ]


def render(matrix: Matrix) -> dict[Path, str]:
    releases = {target: rows for target, rows in matrix.items() if not target.stack}
    stacks = {target: rows for target, rows in matrix.items() if target.stack}
    pages = {"README": _patches_page(releases), "stacks": _stacks_page(stacks), "upstream": upstream.page_lines()}
    return {ROOT / "patches" / f"{name}.md": "\n".join(lines) + "\n" for name, lines in pages.items()}
