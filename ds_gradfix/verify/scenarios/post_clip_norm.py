from math import inf

from ..replay.case import InjectedFault
from .scenario import CLIP, FAMILIES, on_family

SCENARIOS = [
    *(on_family("post-clip-norm", family, check_norm=True, clip=CLIP, groups=2) for family in FAMILIES),
    on_family("post-clip-norm", "plain", "unclipped", check_norm=True),
    on_family("post-clip-norm", "zero1", "skipped", check_norm=True, fault=InjectedFault(inf)),
]
