"""Runs each scenario stock and patched, on GPUs where there are enough, and else on CPU ranks."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from .harness.cpu import prepare_cpu
from .harness.outcome import Outcome, fails_as_stock
from .harness.plugin import Plugin
from .scenarios import Scenario


class Proof(NamedTuple):
    scenario: Scenario
    on_device: bool
    stock: Outcome
    patched: Outcome

    @property
    def could_not_run(self) -> bool:
        """Both runs stop in the same way, so the cause is DeepSpeed or the machine, and nothing is proved."""
        return fails_as_stock(self.patched, self.stock)

    @property
    def failed(self) -> bool:
        return bool(self.patched.problems) and not self.could_not_run


def _on_fewer_ranks(scenario: Scenario, devices: int) -> Iterator[Scenario]:
    """Yields the scenario with one rank per device, if it is a data-parallel replay that needs more.

    The whole scenario still runs on the CPU, since a defect between ranks may not show with fewer.
    """
    case, is_replay = scenario.case, scenario.runner is None and scenario.job is None
    if 0 < devices < case.ranks and is_replay and case.replicas == case.ranks and not case.experts:
        yield replace(scenario, name=f"{scenario.name}@{devices}-gpu", case=replace(case, ranks=devices))


def prove(
    scenarios: list[Scenario], devices: int, plugin: Plugin, show: Callable[[str], None]
) -> tuple[list[Proof], list[str]]:
    """Returns the proofs, and notes on the scenarios that had to move from the GPUs to the CPU."""
    on_devices = [each for each in scenarios if each.case.ranks <= devices]
    on_cpu = [each for each in scenarios if each.case.ranks > devices]
    extras = [cut for each in on_cpu for cut in _on_fewer_ranks(each, devices)]
    proofs: list[Proof] = []
    moved: dict[str, list[str]] = {}

    def run_both(scenario: Scenario, on_device: bool) -> Proof:
        show(f"[{len(proofs) + 1}/{len(scenarios) + len(extras)}] {scenario.id}")
        return Proof(scenario, on_device, scenario.run(None, on_device), scenario.run(plugin, on_device))

    # The GPUs come first, because setting up for the CPU hides them.
    for scenario in [*on_devices, *extras]:
        proof = run_both(scenario, True)
        if proof.could_not_run and scenario in on_devices:
            on_cpu.append(scenario)
            moved.setdefault(str(proof.stock), []).append(scenario.id)
        else:
            proofs.append(proof)
    for scenario in on_cpu:
        with contextlib.redirect_stdout(io.StringIO()):  # Older releases print while they are imported.
            prepare_cpu()
        proofs.append(run_both(scenario, False))
    notes = [
        f"Run on CPU ranks, since stock DeepSpeed fails on the GPUs too ({cause}): {', '.join(names)}."
        for cause, names in moved.items()
    ]
    return proofs, notes
