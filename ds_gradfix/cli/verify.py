"""`ds-gradfix verify`"""

from __future__ import annotations

import argparse
import atexit
import json
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..errors import GradfixError
from ..terminal import fill
from .output import print_lines

if TYPE_CHECKING:
    from ..settings import Settings
    from ..verify.harness.outcome import Outcome
    from ..verify.proofs import Proof
    from ..verify.scenarios import Scenario

SUMMARY = "Train a tiny model with plain PyTorch, stock DeepSpeed and patched DeepSpeed, and compare every step."
EPILOG = """examples:
  ds-gradfix verify                        the scenarios of every patch for the installed release
  ds-gradfix verify ds_config.json         your settings, scaled down, healthy and with faults
  ds-gradfix verify --only nonfinite-skip --json

exit codes:
  0  every patched run is right, apart from those in which stock DeepSpeed stops in the same way
  1  a patched run is wrong, crashes or hangs
  2  unusable input, or no scenario could run"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", nargs="?", help="anything that `ds-gradfix check` reads")
    parser.add_argument("--only", metavar="TEXT", default="", help="run only the scenarios whose name contains this")
    parser.add_argument("--cpu", action="store_true", help="use CPU ranks even if there are GPUs")


def run(options: argparse.Namespace) -> int:
    from ..runtime.lifecycle import read_settings, unapply
    from ..runtime.status import installed_release
    from ..verify.harness.ranks import reusing_ranks
    from ..versions import OLDEST_RELEASE, is_too_old

    release, settings = installed_release(), read_settings({})
    if release is None or is_too_old(release):
        raise GradfixError(f"verify needs DeepSpeed {OLDEST_RELEASE} or later, and found {release or 'none'}.")
    unapply()  # under DS_GRADFIX=1; each trial switches the plugin on or off for itself
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks are cleaned up
    _use_temporary_caches()
    with reusing_ranks():
        verify = _verify_patches if options.config is None else _verify_config
        devices, probe_notes = (0, []) if options.cpu else _count_devices()
        results, notes = verify(options, release, settings, devices)
    notes = [*probe_notes, *notes]
    if not results:
        raise GradfixError(f"No scenario for DeepSpeed {release} has {options.only!r} in its name.")
    if options.json:
        print(json.dumps(_as_data(release, results, notes), indent=2))
    else:
        print_lines(_as_table(release, results, notes))
    if all(result.could_not_run for result in results):
        raise GradfixError(f"Nothing was proved: stock DeepSpeed stops in every scenario ({results[0].stock}).")
    return int(any(result.failed for result in results))


def _count_devices() -> tuple[int, list[str]]:
    from ..verify.harness.ranks import device_count

    try:
        return device_count(), []
    except GradfixError as error:
        return 0, [f"{error} So nothing ran on a GPU."]


def _use_temporary_caches() -> None:
    """They are removed at exit, and last of all: where Triton is installed, DeepSpeed writes to one as Python ends."""
    caches = tempfile.mkdtemp(prefix="ds_gradfix_")
    atexit.register(shutil.rmtree, caches, ignore_errors=True)
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        os.environ.setdefault(variable, caches)


def _verify_patches(
    options: argparse.Namespace, release: str, settings: Settings, devices: int
) -> tuple[list[Proof], list[str]]:
    from ..patches.patch import in_words
    from ..plan import PatchState, plan
    from ..runtime.status import installed_libraries
    from ..verify.frameworks.trial import is_installed
    from ..verify.scenarios import SCENARIOS, STACK_SCENARIOS

    decisions = plan(release, None, settings, installed_libraries())
    names = {
        each.patch.name for each in decisions if each.patch.repairs and each.state is not PatchState.NOT_ON_RELEASE
    }
    scenarios = [
        each for each in SCENARIOS if each.patch in names and each.can_run(release) and options.only in each.id
    ]
    # All of these: they show that the installed frameworks train as under DDP, whatever the catalogue expects.
    driven = [each for each in STACK_SCENARIOS if each.job and is_installed(each.job) and options.only in each.id]
    unrepaired = [each for each in decisions if each.state is PatchState.UNSUPPORTED]
    notes = [f"Not repaired on this release, with {in_words(each.affects)}: {each.reason}" for each in unrepaired]
    results, moves = _run_all([*scenarios, *driven], devices, settings)
    return results, [*moves, *notes]


def _verify_config(
    options: argparse.Namespace, release: str, settings: Settings, devices: int
) -> tuple[list[Proof], list[str]]:
    from ..configs import read_config
    from ..verify.own_config import ScaledConfig

    scaled = ScaledConfig(read_config(options.config).config, release)
    results, moves = _run_all([each for each in scaled.scenarios() if options.only in each.id], devices, settings)
    if runs := [result.patched.run for result in results if result.patched.run]:
        special = [each for each in scaled.special_scenarios(runs[0]) if options.only in each.id]
        # Once the CPU has been set up, the devices are hidden.
        more, more_moves = _run_all(special, devices * all(result.on_device for result in results), settings)
        results, moves = results + more, moves + more_moves
    return results, [*moves, *scaled.changes]


def _run_all(scenarios: list[Scenario], devices: int, settings: Settings) -> tuple[list[Proof], list[str]]:
    from ..verify.proofs import prove

    # The reference expects the norm after clipping, and a reported defect must be seen and not raised.
    plugin = {**asdict(settings), "grad_norm": "post_clip", "strict": False}
    try:
        return prove(scenarios, devices, plugin, _show_progress)
    finally:
        _show_progress("")


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def _as_data(release: str, results: list[Proof], notes: list[str]) -> dict[str, Any]:
    def outcome(each: Outcome) -> dict[str, Any]:
        problems = [problem._asdict() for problem in each.problems]
        return {"verdict": each.verdict, "error": each.worst_error, "problems": problems, "traceback": each.traceback}

    scenarios = [
        {
            "name": each.scenario.id,
            "on_device": each.on_device,
            "stock": outcome(each.stock),
            "patched": outcome(each.patched),
            "could_not_run": each.could_not_run,
        }
        for each in results
    ]
    return {"deepspeed": release, "scenarios": scenarios, "notes": notes}


def _as_table(release: str, results: list[Proof], notes: list[str]) -> list[str]:
    width = max(len(result.scenario.id) for result in results) + 2
    on_devices = sum(result.on_device for result in results)
    on_cpu = len(results) - on_devices
    lines = [
        f"DeepSpeed {release} against plain PyTorch: {on_devices} scenarios on GPUs, {on_cpu} on CPU ranks",
        "",
        f"{'scenario':{width}}{'patched':22}stock",
    ]
    for each in results:
        verdict = (
            each.patched.verdict.upper() if each.failed else "could not run" if each.could_not_run else each.patched
        )
        lines.append(f"{each.scenario.id:{width}}{verdict!s:22}{each.stock}")
    failures = [result for result in results if result.failed]
    for scenario, _, _, patched in failures:
        lines += ["", f"{scenario.id}, patched: {patched}", *patched.warnings[:1]]
        lines += ["    " + line for line in patched.traceback.splitlines()[-12:]]
    if notes:
        lines += ["", "Notes:", *(line for note in notes for line in fill(note, "  - ", "    ").split("\n"))]
    lines.append("")
    ran = [result for result in results if not result.could_not_run]
    if len(ran) < len(results):
        lines.append(f"{len(results) - len(ran)} could not run, with or without the plugin, and prove nothing.")
    wrong = sum(bool(result.stock.problems) for result in ran)
    lines.append(f"Of {len(ran)} scenarios, stock fails {wrong} and patched fails {len(failures)}.")
    return lines
