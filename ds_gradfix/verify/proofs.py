"""Runs scenarios stock and patched, on the GPUs where that proves something, and says what each pair shows."""

from __future__ import annotations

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
        """Both stop in the same way, so the cause is DeepSpeed's or the machine's. That proves nothing."""
        return fails_as_stock(self.patched, self.stock)

    @property
    def failed(self) -> bool:
        return bool(self.patched.problems) and not self.could_not_run


def _cut_down(scenario: Scenario, devices: int) -> Iterator[Scenario]:
    """A plain replay also runs on as many ranks as there are devices. It stands beside the whole one, since a defect
    between ranks may not show in it."""
    case, is_replay = scenario.case, scenario.runner is None and scenario.job is None
    if 0 < devices < case.ranks and is_replay and case.replicas == case.ranks and not case.experts:
        yield replace(scenario, name=f"{scenario.name}@{devices}-gpu", case=replace(case, ranks=devices))


def prove(
    scenarios: list[Scenario], devices: int, plugin: Plugin, show: Callable[[str], None]
) -> tuple[list[Proof], list[str]]:
    """The proofs, and notes on those that had to leave the devices."""
    on_devices = [each for each in scenarios if each.case.ranks <= devices]
    on_cpu = [each for each in scenarios if each.case.ranks > devices]
    extras = [cut for each in on_cpu for cut in _cut_down(each, devices)]
    proofs: list[Proof] = []
    moved: dict[str, list[str]] = {}

    def attempt(scenario: Scenario, on_device: bool) -> Proof:
        show(f"[{len(proofs) + 1}/{len(scenarios) + len(extras)}] {scenario.id}")
        return Proof(scenario, on_device, scenario.run(None, on_device), scenario.run(plugin, on_device))

    # Devices first: setting up for the CPU hides them.
    for scenario in [*on_devices, *extras]:
        proof = attempt(scenario, True)
        if proof.could_not_run and scenario in on_devices:
            on_cpu.append(scenario)
            moved.setdefault(str(proof.stock), []).append(scenario.id)
        else:
            proofs.append(proof)
    for scenario in on_cpu:
        with contextlib.redirect_stdout(io.StringIO()):  # older releases log there as they are imported
            prepare_cpu()
        proofs.append(attempt(scenario, False))
    notes = [
        f"Run on CPU ranks, since stock DeepSpeed fails on the GPUs too ({cause}): {', '.join(names)}."
        for cause, names in moved.items()
    ]
    return proofs, notes
