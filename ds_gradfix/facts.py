"""What a plan needs to know about a run. A live engine and a config file both reduce to this."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

OLDEST_RELEASE = "0.12.3"
ANY_RELEASE = "any"  # may lie in every range
ONEBIT_OPTIMIZERS = ("onebitadam", "zerooneadam", "onebitlamb")


class Family(Enum):
    """The class that DeepSpeed wraps around the user's optimizer."""

    PLAIN = "no wrapper"
    FUSED = "FP16_Optimizer"
    UNFUSED = "FP16_UnfusedOptimizer"
    BF16 = "BF16_Optimizer"
    ZERO12 = "ZeRO-1/2"
    ZERO3 = "ZeRO-3"


ZERO_FAMILIES = (Family.ZERO12, Family.ZERO3)
HALF_FAMILIES = (Family.FUSED, Family.UNFUSED)


@dataclass(frozen=True)
class Run:
    release: str
    family: Family
    stage: int = 0
    precision: str = "fp32"  # of the weights: fp32, fp16 or bf16
    dynamic_loss_scale: bool = False
    accumulation_steps: int = 1
    accumulation_precision: str = "fp32"
    autocast: str | None = None  # the precision of DeepSpeed's torch_autocast
    clipping: bool = False
    offload: bool = False
    overlap_comm: bool = False
    contiguous_gradients: bool = True
    reduce_scatter: bool = True
    predivide: bool = False  # gradient_predivide_factor is not 1
    optimizer: str = ""  # lower case, as in the config: adam, muon, onebitadam, ...
    pipeline: bool = False
    moe: bool = False
    tensor_parallel: bool = False
    sequence_parallel: bool = False

    def on(self, *ranges: str) -> bool:
        return may_be_within(self.release, *ranges)


@functools.cache
def tested_releases() -> tuple[str, ...]:
    return tuple(Path(__file__).with_name("tested_releases.txt").read_text(encoding="ascii").split())


def is_tested(release: str) -> bool:
    # Installing a published release outside a git checkout can append this suffix.
    return release.removesuffix("+unknown") in tested_releases()


@functools.cache
def within(release: str, *ranges: str) -> bool:
    """Whether the version number, without its build suffix, lies in one of the ranges."""
    try:
        number = Version(release).base_version
    except InvalidVersion:
        return False
    return any(number in SpecifierSet(text) for text in ranges)


@functools.cache
def may_be_within(release: str, *ranges: str) -> bool:
    """An untested build may have the defects of the tested releases on either side of it."""
    if is_tested(release):
        return within(release, *ranges)
    if not within(release, ">=0"):
        return True  # nothing can be told from its version
    earlier = [each for each in tested_releases() if within(release, f">{each}")]
    later = [each for each in tested_releases() if within(release, f"<={each}")]
    return any(within(each, *ranges) for each in (release, *earlier[-1:], *later[:1]))


def is_too_old(release: str) -> bool:
    return within(release, f"<{OLDEST_RELEASE}")
