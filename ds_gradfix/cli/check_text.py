"""The text of `check`: the verdict, what will happen, what could, and what was not checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..configs.defects import Defect
from ..configs.report import ConfigReport
from ..configs.training_loops import KINDS
from ..terminal import fill, inert

_Row = tuple[str, str]
_WIDEST_NAME, _NAMES_IN_FOLD = 24, 4
_NOT_CHECKED = (
    "Not checked: the model, script, data and unknown defects. To audit the run: DS_GRADFIX=1 DS_GRADFIX_OBSERVE=1."
)
_VERDICTS = {
    "wrong": "WRONG",
    "depends": "MAY BE WRONG, depending on what the config leaves open",
    "mistakes": "NOT AS MEANT, for the config has mistakes",
    "slightly off": "slightly off",
    "no known defect": "no known defect in an ordinary run",
    "stopped": "STOPPED before the first step",
    "refused": "DeepSpeed will not start",
    "not covered": "not known",
}


def render(report: ConfigReport, verbose: bool = False) -> str:
    sure = [each for each in report.defects if each.outlook == "will"]
    open_ones = [each for each in report.defects if each.outlook == "depends" or (each.fails and each not in sure)]
    rest = [each for each in report.defects if each not in (*sure, *open_ones)]
    tense = "happened" if report.past_run else "will happen"
    blocks = {
        "Mistakes in the config": [(each.key or "config", each.message) for each in report.mistakes if each.fails],
        f"What {tense} on stock DeepSpeed, the worst first": list(map(_row, sure)),
        "What depends on the script or on values that the config leaves open": list(map(_row, open_ones)),
        "What could happen": list(map(_row, rest)) * verbose,
        "Worth a look": [(each.key or "config", each.message) for each in report.mistakes if not each.fails],
    }
    lines = [_subject(report), *(fill(line, "  ", "    ") for line in _verdict(report)), *_tables(blocks)]
    if report.notes:
        lines += ["", "Notes:", *(fill(note, "  - ", "    ") for note in report.notes)]
    folded = [fill(_fold(rest))] if rest and not verbose else []
    return "\n".join([*lines, "", *folded, fill(_NOT_CHECKED)])


def _subject(report: ConfigReport) -> str:
    drivers = f", under {' or '.join(KINDS[kind] for kind in report.drivers)}" * (len(report.drivers) < len(KINDS))
    versions = ", ".join(f"{name} {version}" for name, version in report.stack.items() if version)
    return inert(f"{report.config} on DeepSpeed {report.deepspeed}{drivers}" + f" ({versions})" * bool(versions))


def _verdict(report: ConfigReport) -> Iterator[str]:
    without, with_plugin = (_VERDICTS[report.verdict[key]] for key in ("without_plugin", "with_plugin"))
    if past := report.past_run:
        steps = "" if past.steps is None else f" at step {past.steps:,}"
        yield f"It was saved{steps} {'with' if past.had_plugin else 'with no sign of'} the plugin."
    count = report.failures
    change = f" {count} {'finding requires' if count == 1 else 'findings need'} a change from you." * bool(count)
    yield f"Without the plugin: {without}."
    yield f"With the plugin (DS_GRADFIX=1): {with_plugin}.{change}"


def _tables(blocks: dict[str, list[_Row]]) -> Iterator[str]:
    names = [name for rows in blocks.values() for name, _ in rows if len(name) <= _WIDEST_NAME]
    indent = " " * (max(map(len, names), default=0) + 4)
    for title, rows in blocks.items():
        yield from ["", f"{title}:"] * bool(rows)
        for name, text in rows:
            if len(name) > _WIDEST_NAME:
                yield from [f"  {inert(name)}", fill(text, indent, indent)]
            else:
                yield fill(text, f"  {name}".ljust(len(indent)), indent)


def _row(defect: Defect) -> _Row:
    if defect.outlook == "could":
        limits = [defect.condition and f"with {defect.condition}", defect.occasion and f"if {defect.occasion}"]
        only = ", and only ".join(filter(None, limits))
    else:
        only = defect.strikes_when
    outcome = "Repaired." if defect.repaired else f"NOT repaired. {defect.remedy}"
    return defect.name, " ".join(filter(None, (defect.effect, only and f"Only {only}.", outcome)))


def _fold(defects: Sequence[Defect]) -> str:
    names = ", ".join(each.name for each in defects[:_NAMES_IN_FOLD]) + ", ..." * (len(defects) > _NAMES_IN_FOLD)
    return (
        f"{len(defects)} more could happen with a special model, script or event ({names}). "
        f"The plugin repairs {sum(each.repaired for each in defects)} of them, and --verbose lists them all."
    )
