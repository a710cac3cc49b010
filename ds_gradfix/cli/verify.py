"""`ds-gradfix verify`"""

import argparse
import atexit
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import asdict
from typing import Any

from ..configs import read_config
from ..errors import GradfixError
from ..patches.patch import in_words
from ..plan import PatchState, plan
from ..runtime.lifecycle import read_settings, unapply
from ..runtime.status import installed_libraries, installed_release
from ..settings import Settings
from ..terminal import table
from ..verify.frameworks.trial import is_installed
from ..verify.harness.outcome import Outcome
from ..verify.harness.ranks import device_count, reusing_ranks
from ..verify.own_config import ScaledConfig
from ..verify.proofs import Proof, prove
from ..verify.scenarios import SCENARIOS, STACK_SCENARIOS, Scenario
from ..versions import OLDEST_RELEASE, is_too_old
from .output import notes_section, print_json, print_lines, redraw_progress


def run(options: argparse.Namespace) -> int:
    release, settings = installed_release(), read_settings({})
    if release is None or is_too_old(release):
        raise GradfixError(f"verify needs DeepSpeed {OLDEST_RELEASE} or later, and found {release or 'none'}.")
    unapply()  # DS_GRADFIX may be set, but each trial turns the plugin on or off for itself.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The ranks are then cleaned up, as after Ctrl-C.
    _use_temporary_caches()
    with reusing_ranks():
        verify = _verify_patches if options.config is None else _verify_config
        devices, probe_notes = (0, []) if options.cpu else _count_devices()
        results, notes = verify(options, release, settings, devices)
    notes = [*probe_notes, *notes]
    if not results:
        raise GradfixError(f"No scenario for DeepSpeed {release} has {options.only!r} in its name.")
    if options.json:
        print_json(_as_data(release, results, notes))
    else:
        print_lines(_as_text(release, results, notes))
    if all(result.could_not_run for result in results):
        raise GradfixError(f"Nothing was proved: stock DeepSpeed stops in every scenario ({results[0].stock}).")
    return int(any(result.failed for result in results))


def _count_devices() -> tuple[int, list[str]]:
    try:
        return device_count(), []
    except GradfixError as error:
        return 0, [f"{error} So nothing ran on a GPU."]


def _use_temporary_caches() -> None:
    """Keep compilers' caches in a folder that is removed last of all, since DeepSpeed writes to Triton's at exit."""
    caches = tempfile.mkdtemp(prefix="ds_gradfix_")
    atexit.register(shutil.rmtree, caches, ignore_errors=True)
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        os.environ.setdefault(variable, caches)


def _verify_patches(
    options: argparse.Namespace, release: str, settings: Settings, devices: int
) -> tuple[list[Proof], list[str]]:
    decisions = plan(release, None, settings, installed_libraries())
    names = {
        each.patch.name for each in decisions if each.patch.repairs and each.state is not PatchState.NOT_ON_RELEASE
    }
    scenarios = [
        each for each in SCENARIOS if each.patch in names and each.can_run(release) and options.only in each.id
    ]
    # These all run, whatever the catalogue expects, to show that the installed frameworks train as under DDP.
    under_frameworks = [
        each for each in STACK_SCENARIOS if each.job and is_installed(each.job) and options.only in each.id
    ]
    unrepaired = [each for each in decisions if each.state is PatchState.UNSUPPORTED]
    notes = [f"Not repaired on this release, with {in_words(each.affects)}: {each.reason}" for each in unrepaired]
    results, device_notes = _run_all([*scenarios, *under_frameworks], devices, settings)
    return results, [*device_notes, *notes]


def _verify_config(
    options: argparse.Namespace, release: str, settings: Settings, devices: int
) -> tuple[list[Proof], list[str]]:
    scaled = ScaledConfig(read_config(options.config).config, release)
    results, device_notes = _run_all(
        [each for each in scaled.scenarios() if options.only in each.id], devices, settings
    )
    if runs := [result.patched.run for result in results if result.patched.run]:
        special = [each for each in scaled.special_scenarios(runs[0]) if options.only in each.id]
        if not all(result.on_device for result in results):
            devices = 0  # Setting up CPU ranks has hidden the GPUs.
        more, more_notes = _run_all(special, devices, settings)
        results, device_notes = results + more, device_notes + more_notes
    return results, [*device_notes, *scaled.changes]


def _run_all(scenarios: list[Scenario], devices: int, settings: Settings) -> tuple[list[Proof], list[str]]:
    # The reference expects the norm after clipping, and a reported defect must be seen and not raised.
    plugin = {**asdict(settings), "grad_norm": "post_clip", "strict": False}
    try:
        return prove(scenarios, devices, plugin, _show_progress)
    finally:
        redraw_progress("")


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        redraw_progress(text)
    else:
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


def _as_text(release: str, results: list[Proof], notes: list[str]) -> list[str]:
    on_devices = sum(result.on_device for result in results)
    on_cpu = len(results) - on_devices
    headline = f"DeepSpeed {release} against plain PyTorch: {on_devices} scenarios on GPUs, {on_cpu} on CPU ranks"
    rows = [(each.scenario.id, _patched_cell(each), str(each.stock)) for each in results]
    lines = table([headline, "", ("scenario", "patched", "stock"), *rows])
    failures = [result for result in results if result.failed]
    for scenario, _, _, patched in failures:
        lines += ["", f"{scenario.id}, patched: {patched}", *patched.warnings[:1]]
        lines += ["    " + line for line in patched.traceback.splitlines()[-12:]]
    lines += [*notes_section(notes), ""]
    ran = [result for result in results if not result.could_not_run]
    if len(ran) < len(results):
        lines.append(f"{len(results) - len(ran)} could not run, with or without the plugin, and prove nothing.")
    wrong = sum(bool(result.stock.problems) for result in ran)
    lines.append(f"Of {len(ran)} scenarios, stock fails {wrong} and patched fails {len(failures)}.")
    return lines


def _patched_cell(result: Proof) -> str:
    if result.failed:
        return result.patched.verdict.upper()
    return "could not run" if result.could_not_run else str(result.patched)
