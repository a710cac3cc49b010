import functools

from ..replay.case import Case
from ..replay.closed_form import WHOLE_GRADIENTS, run_closed_form, sequence_parallel
from .scenario import Scenario

_RUN = functools.partial(run_closed_form, sequence_parallel)

SCENARIOS = [
    Scenario("sequence-parallel-groups", "zero3", Case(stage=3, zero=WHOLE_GRADIENTS), runner=_RUN),
]
