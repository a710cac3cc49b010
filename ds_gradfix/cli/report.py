"""`ds-gradfix report`"""

from __future__ import annotations

import argparse
from dataclasses import asdict

from ..terminal import table
from .output import print_json, print_lines

SUMMARY = "Sum up a run's journal: what happened, and did the plugin change anything?"
EPILOG = """examples:
  DS_GRADFIX=1 DS_GRADFIX_JOURNAL=run deepspeed train.py
  ds-gradfix report run
  ds-gradfix report run --plot run.png

exit codes:
  0  the journal was read
  2  unusable input"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("journal", metavar="DIR", help="the journal's folder, or one engine's file")
    parser.add_argument("--plot", metavar="FILE", help="draw the norms and a map of the layers; needs matplotlib")


def run(options: argparse.Namespace) -> int:
    from ..journal import plot
    from ..journal.reader import JobJournal, journals_in, name_run
    from ..journal.report import rows_of, summarise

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
    return 0
