import functools

from ..replay.case import Case
from ..replay.closed_form import run_closed_form, sequence_parallel
from .scenario import Scenario

_RUN = functools.partial(run_closed_form, sequence_parallel)

SCENARIOS = [
    Scenario("sequence-parallel-scale", "plain", Case(), runner=_RUN, proves="without zero"),
    Scenario("sequence-parallel-scale", "zero3", Case(stage=3), runner=_RUN, proves="zero3"),
]
