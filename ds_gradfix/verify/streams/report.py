"""What a check is given, and what it has found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ..harness.outcome import Problem
from .hazards import Hazard, Site


class Usage(NamedTuple):
    """How the checked script uses the device, beyond what its Case says."""

    side_layers: tuple[str, ...] = ()  # Their gradients are computed on a second stream.
    own_stream: bool = False  # The whole training loop runs on a stream other than the default one.
    scalar_param: bool = False  # One parameter is so small that a ZeRO-3 rank owns none of it.


PLAIN_USAGE = Usage()


class TrainingResult(NamedTuple):
    losses: list[float]  # one for each forward
    weights: dict[str, list[float]]  # this rank's master weights at the end
    accused: tuple[str, ...] = ()  # the parameters in the live audit's findings

    def departure_from(self, expected: TrainingResult) -> str | None:
        """Describes the first difference, if any. The order of streams changes no bit, so there is no tolerance."""
        for index, (loss, wanted) in enumerate(zip(self.losses, expected.losses)):
            if not _same(loss, wanted):
                return f"the loss of forward {index + 1} is {loss:.6g}, expected {wanted:.6g}"
        for name, values in self.weights.items():
            if not all(map(_same, values, expected.weights[name])):
                return f"{name} ends up different"
        return None


@dataclass
class StreamReport:
    """What the checker has found on one rank."""

    in_order: TrainingResult
    disturbed: dict[str, TrainingResult] = field(default_factory=dict)  # by what was done to the schedule
    acted: dict[str, int] = field(default_factory=dict)
    # The rest comes from the model, and stays empty on hardware.
    hazards: list[Hazard] = field(default_factory=list)
    overlap: float = 0.0  # the mean over the backward passes that communicate
    host_syncs: list[Site] = field(default_factory=list)
    held_bytes: int = 0  # the most that record_stream keeps from reuse, with the device as far behind as it may be
    collectives_on_side_streams: int = 0  # Without any, a clean report says nothing about overlap_comm.

    @property
    def problems(self) -> list[Problem]:
        departures = {how: training.departure_from(self.in_order) for how, training in self.disturbed.items()}
        return [
            *(Problem("race", str(hazard)) for hazard in self.hazards),
            *(Problem("update", f"with {how}, {text}") for how, text in departures.items() if text),
        ]


def _same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))
