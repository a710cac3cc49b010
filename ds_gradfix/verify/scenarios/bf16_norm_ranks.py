from dataclasses import replace
from math import nan

from ..replay.case import InjectedFault
from .scenario import CLIP, FAMILIES, Scenario, on_family

SCENARIOS = [
    on_family("bf16-norm-ranks", "bf16-optimizer", unused="rank", clip=CLIP),
    Scenario(
        "bf16-norm-ranks",
        "bf16-optimizer-nan",
        replace(FAMILIES["bf16-optimizer"], unused="rank", fault=InjectedFault(nan, param="optional.weight")),
        hangs_stock=True,
    ),
]
