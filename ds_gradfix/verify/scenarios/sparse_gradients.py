import functools

from ..replay.case import Case
from ..replay.closed_form import run_closed_form, sparse
from .scenario import Scenario

_RUN = functools.partial(run_closed_form, sparse)

SCENARIOS = [
    Scenario("sparse-gradients", "plain", Case(clip=0.1), runner=_RUN, proves="plain"),
    Scenario("sparse-gradients", "unfused", Case(precision="fp16", clip=0.1), runner=_RUN, proves="unfused"),
]
