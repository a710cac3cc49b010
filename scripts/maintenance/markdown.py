"""Lays out the Markdown tables of the generated pages, the scripts and the benchmarks."""

from collections.abc import Iterable, Iterator, Sequence


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """Yields one line at a time, so that a benchmark can print each row as soon as it is measured."""
    yield _line(header)
    yield "|---" * len(header) + "|"
    yield from map(_line, rows)


def print_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    for line in table(header, rows):
        print(line, flush=True)


def _line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"
