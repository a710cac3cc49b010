from ..streams.usage import Usage
from .races import NOTHING_PERSISTS, TWO_STREAMS, UNTIMED, overlapping, race

SCENARIOS = [
    race(
        "zero3-streams",
        "early-gather",
        overlapping(NOTHING_PERSISTS, stage=3, steps=3, config=UNTIMED),
        proves="order",
    ),
    race("zero3-streams", "two-streams", overlapping(stage=3, steps=1), TWO_STREAMS, proves="producer"),
    race(
        "zero3-streams",
        "unowned-scalar",
        overlapping({"contiguous_gradients": False}, stage=3, steps=1),
        Usage(scalar_param=True),
        proves="order",
    ),
]
