"""The commands, with their help and their arguments. The first line of each help is the command's summary."""

import argparse
from typing import NoReturn

from ..terminal import inert
from ..version import __version__
from ..versions import LibraryVersions

_STATUS = """Show which patches the installed DeepSpeed release needs.

examples:
  ds-gradfix status
  ds-gradfix status --verbose
  DS_GRADFIX=1 DS_GRADFIX_DISABLE=init-step ds-gradfix status --json"""

_CHECK = """Say whether a config or a recipe trains wrongly, or whether a checkpoint or an export is ruined.

examples:
  ds-gradfix check ds_config.json
  ds-gradfix check recipe.yaml --deepspeed 0.15.4 --transformers 4.47.1 --accelerate 1.2.1
  ds-gradfix check output/checkpoint-500
  ds-gradfix check runs/*
  ds-gradfix check output/final --against output/checkpoint-500
  ds-gradfix check configs/*.json --driver trainer --json

exit codes:
  0  clean, or the plugin repairs everything
  1  findings that the plugin does not repair, a ruined folder, or an export that differs
  2  unusable input, or an export whose trained weights cannot all be compared"""

_VERIFY = """Train a tiny model with plain PyTorch, stock DeepSpeed and patched DeepSpeed, and compare every step.

examples:
  ds-gradfix verify                        the scenarios of every patch for the installed release
  ds-gradfix verify ds_config.json         your settings, scaled down, healthy and with faults
  ds-gradfix verify --only nonfinite-skip --json

exit codes:
  0  every patched run is right, apart from those in which stock DeepSpeed stops in the same way
  1  a patched run is wrong, crashes or hangs
  2  unusable input, or no scenario could run"""

_REPORT = """Sum up a run's journal: what happened, and did the plugin change anything?

examples:
  DS_GRADFIX=1 DS_GRADFIX_JOURNAL=run deepspeed train.py
  ds-gradfix report run
  ds-gradfix report run --plot run.png

exit codes:
  0  the audit has found no fault, or has not run
  1  it has found one
  2  unusable input"""

_DIFF = """Say whether two runs made the same updates, and if not, where and how they first diverge.

examples:
  DS_GRADFIX=1 DS_GRADFIX_JOURNAL=ddp torchrun --nproc_per_node 2 train.py
  DS_GRADFIX=1 DS_GRADFIX_JOURNAL=zero torchrun --nproc_per_node 2 train.py --deepspeed ds_config.json
  ds-gradfix diff ddp zero
  ds-gradfix diff reference candidate --tolerance 0.01 --steps 20

exit codes:
  0  they agree
  1  they do not, or too little was compared
  2  unusable input"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(inert(message))  # The message may quote an argument.


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ds-gradfix", description="Makes DeepSpeed's gradient path right.")
    parser.add_argument("--version", action="version", version=f"ds_gradfix {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str) -> argparse.ArgumentParser:
        summary, _, epilog = text.partition("\n\n")
        layout = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, formatter_class=layout)

    command = add("status", _STATUS)
    command.add_argument("--verbose", action="store_true", help="list every patch and integration, with its reason")

    command = add("check", _CHECK)
    command.add_argument(
        "config",
        metavar="CONFIG",
        nargs="+",
        help="DeepSpeed's JSON, accelerate's YAML, a training recipe, a checkpoint, an export, or - for stdin",
    )
    command.add_argument("--against", metavar="CHECKPOINT", help="compare an export with this checkpoint's weights")
    command.add_argument("--deepspeed", metavar="X.Y.Z", help="the release to judge by (default: the installed one)")
    for library in LibraryVersions._fields:
        command.add_argument(f"--{library}", metavar="X.Y.Z", help="its version (default: the installed one)")
    command.add_argument(
        "--driver", choices=("trainer", "accelerate", "deepspeed"), help="the training loop (default: any that fits)"
    )
    command.add_argument("--steps", type=int, metavar="N", help="the run's length, to judge a 1-bit freeze_step by")
    command.add_argument("--verbose", action="store_true", help="also list what could happen, and every tensor's name")

    command = add("verify", _VERIFY)
    command.add_argument("config", metavar="CONFIG", nargs="?", help="anything that `ds-gradfix check` reads")
    command.add_argument("--only", metavar="TEXT", default="", help="run only the scenarios whose name contains this")
    command.add_argument("--cpu", action="store_true", help="use CPU ranks even if there are GPUs")

    command = add("report", _REPORT)
    command.add_argument("journal", metavar="DIR", help="the journal's folder, or one engine's file")
    command.add_argument("--plot", metavar="FILE", help="draw the norms and a map of the layers; needs matplotlib")

    command = add("diff", _DIFF)
    for name in "ab":
        command.add_argument(name, metavar=name.upper(), help="a journal's folder, or a job as `report` names it")
    command.add_argument("--tolerance", type=float, metavar="X", help="a fixed share (default: rounding and drift)")
    command.add_argument("--steps", type=int, metavar="N", help="compare the first N common steps, and fail with fewer")

    for command in commands.choices.values():
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
    return parser
