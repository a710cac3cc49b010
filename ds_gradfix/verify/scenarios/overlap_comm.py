from .races import HEAD_FITS, TWO_STREAMS, overlapping, race

SCENARIOS = [
    race("overlap-comm", "refill", overlapping(HEAD_FITS), proves="order"),
    race("overlap-comm", "oversized", overlapping(), proves="order"),
    race("overlap-comm", "oversized-no-reduce-scatter", overlapping({"reduce_scatter": False}), proves="order"),
    race("overlap-comm", "two-streams", overlapping(), TWO_STREAMS, proves="order"),
]
