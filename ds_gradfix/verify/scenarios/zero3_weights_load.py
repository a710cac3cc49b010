from ..replay.case import Case
from .scenario import Scenario, on_family

_FEWER_RANKS = Case(stage=3, saved_ranks=3, resume_at=1, steps=2, load="module")

SCENARIOS = [
    on_family("zero3-weights-load", "zero3", "module-only", ranks=2, resume_at=1, steps=2, load="module"),
    on_family("zero3-weights-load", "zero3", "split", ranks=2, tensor_parallel=2, resume_at=1, steps=2, load="module"),
    on_family("zero3-weights-load", "zero3", "tag", ranks=2, resume_at=1, steps=2, load="weights", earlier_tag=True),
    Scenario("zero3-weights-load", "zero3-fewer-ranks", _FEWER_RANKS, ("<=0.19.8",)),  # Later releases refuse it.
]
