"""`ds-gradfix report`"""

import argparse
from dataclasses import asdict

from ..journal import plot
from ..journal.reader import JobJournal, journals_in, name_run
from ..journal.report import rows_of, summarise
from ..terminal import table
from .output import print_json, print_lines


def run(options: argparse.Namespace) -> int:
    journals = journals_in(options.journal)
    figure = plot.new_figure(sum(len(each.jobs) for each in journals)) if options.plot else None
    summaries, pictures = [], []
    for journal in journals:
        own = [plot.Picture(name_run(JobJournal(journal, job).start())) for job in journal.jobs] if figure else []
        summaries += summarise(journal, plot.passing(journal, own) if figure else journal)
        pictures += own
    if options.json:
        print_json({"engines": list(map(asdict, summaries))})
    else:
        rows = [row for each in summaries for row in ("", f"{each.path}: {each.run}", *rows_of(each))]
        print_lines(table(rows[1:], indent="  "))
    if figure:
        plot.save(figure, pictures, options.plot)
    return int(any(each.findings for each in summaries))
