from .scenario import on_family

_OVERLAP = {"overlap_comm": True}

SCENARIOS = [
    on_family("zero1-leftovers", "zero1", accumulation=2, unused="last_micro", zero=_OVERLAP),
    on_family("zero1-leftovers", "zero1", "one-rank", accumulation=2, unused="rank_and_last_micro", zero=_OVERLAP),
]
