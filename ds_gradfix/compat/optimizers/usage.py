"""Which of an engine's parameters take no part in a step, and how many steps each has missed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...run_info import Family
from ...utils.types import Tensor
from ..hooks import Call, Hooks, points
from ..hooks.calls import ReduceBucket, ReduceZero3Bucket

if TYPE_CHECKING:
    from .adapter import OptimizerAdapter
    from .zero3 import Zero3Adapter
    from .zero12 import Zero12Adapter

# A module that is run on no input, only to keep the ranks together, says under this key whether it also had some.
HAD_INPUT = "_ds_gradfix_had_input"


@dataclass
class Usage:
    frozen: list[Tensor] | None = None  # These were frozen in every backward of the step. It is None before the first.
    unused: list[Tensor] = field(default_factory=list)  # These are trainable, and no rank has a gradient for them.
    # Under ZeRO, these ids have had a gradient here that has gone into a bucket. It is None before the first.
    reached: set[int] | None = None
    stand_ins: set[int] = field(default_factory=set)  # By id, these wait in ZeRO-1/2's bucket with zeros of ours.
    in_leaves: set[int] = field(default_factory=set)  # By id, ZeRO-3 puts these into a bucket even if it skipped them.
    # A flat buffer has one step count. This is optimizer state, and says how far each parameter's is behind that.
    missed: Counter[Tensor] = field(default_factory=Counter)
    recalls: int = 0  # So often the script has loaded an earlier state in memory, and `missed` has come with it.

    def note_reached(self, *keys: int) -> None:
        self.reached = self.reached or set()
        self.reached.update(keys)

    def still_frozen(self, parameters: Callable[[], list[Tensor]]) -> list[Tensor]:
        candidates = parameters() if self.frozen is None else self.frozen
        self.frozen = [param for param in candidates if not param.requires_grad]
        return self.frozen


def _note_bucket(reduce: ReduceBucket, adapter: Zero12Adapter) -> object:
    bucket, stand_ins = set(map(id, adapter.params_in_bucket(reduce.dtype))), adapter.usage.stand_ins
    adapter.usage.note_reached(*bucket - stand_ins)
    stand_ins -= bucket
    return reduce.proceed()


def _note_zero3_bucket(reduce: ReduceZero3Bucket, adapter: Zero3Adapter) -> object:
    adapter.usage.note_reached(*set(map(id, adapter.params_in_bucket(reduce.dtype))) - adapter.usage.in_leaves)
    return reduce.proceed()


def _forget_reached(call: Call, adapter: OptimizerAdapter) -> object:
    result = call.proceed()
    adapter.usage.reached = None
    return result


def hooks_noting_reached(family: Family) -> Hooks:
    """These fill in `Usage.reached`. Whoever installs them must reset it in each step."""
    forget = points.DROP_SUMS.on(_forget_reached)
    if family is Family.ZERO12:
        return [points.REDUCE_BUCKET.on(_note_bucket), forget]
    return [points.ZERO3_REDUCE_BUCKET.on(_note_zero3_bucket), forget] if family is Family.ZERO3 else []
