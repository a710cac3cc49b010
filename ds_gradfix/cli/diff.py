"""`ds-gradfix diff`"""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..errors import GradfixError
from .output import print_lines

if TYPE_CHECKING:
    from ..journal.diff import Diff

SUMMARY = "Say whether two runs made the same updates, and if not, where and how they first part."
EPILOG = """examples:
  DS_GRADFIX=1 DS_GRADFIX_JOURNAL=ddp torchrun --nproc_per_node 2 train.py
  DS_GRADFIX=1 DS_GRADFIX_JOURNAL=zero torchrun --nproc_per_node 2 train.py --deepspeed ds_config.json
  ds-gradfix diff ddp zero

exit codes:
  0  they agree within rounding
  1  they do not
  2  unusable input"""

_HEADLINES = {
    "parameters": "other parameters",
    "initial weights": "other initial weights",
    "weights": "other weights",
    "data": "other data",
    "skip": "a skipped step",
    "rate": "another learning rate",
    "gradient": "other arithmetic in the gradient",
    "update": "other arithmetic in the optimizer",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "ab":
        parser.add_argument(name, metavar=name.upper(), help="a journal's folder, or one engine's file")


def run(options: argparse.Namespace) -> int:
    from ..journal.diff import compare
    from ..journal.reader import Journal, journals_in

    journals = []
    for place in (options.a, options.b):
        first, *others = journals_in(place).values()
        if others:
            raise GradfixError(f"{place} has {len(others) + 1} engines. Name the file of one, such as {first}.")
        journals.append(Journal(first))
    result = compare(*journals)
    if options.json:
        print(json.dumps(asdict(result), indent=2))
    else:
        print_lines([*_verdict(result), *(f"  {note}" for note in result.notes), f"A: {result.a}", f"B: {result.b}"])
    return int(not result.agree)


def _verdict(result: Diff) -> list[str]:
    from ..diagnose.naming import grouped

    if (parting := result.parting) is not None:
        sentences = parting.text.replace(". ", ".\n").split("\n")
        tensors = f"The worst first: {grouped(parting.parameters, most=3)}.".replace(", ", ",\n  ").split("\n")
        headline = f"The runs part at step {parting.step:,}: {_HEADLINES[parting.cause]}."
        return [headline, *(f"  {line}" for line in (*sentences, *(tensors if parting.parameters else ())))]
    lines = [
        f"The runs agree within rounding, from step {result.first_step:,} to {result.norms_compared_until:,}.",
        f"  Every tensor was compared in {result.fingerprinted_steps:,} of these steps, and its gradient is within "
        f"{result.largest_error:.2g} of the other's.",
    ]
    if result.norms_compared_until != result.last_step:
        lines.append(f"  From there to step {result.last_step:,}, only the rates and skips were compared, and agree.")
    return lines
