"""Turns what the ranks have seen in a second run into one verdict. Only clear evidence may point to hardware."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from ..messages import name_ranks
from ..step import Incident
from ..terminal import NEXT_LINE, inert


class Kind(IntEnum):
    """Where a rank had the NaN or inf. An earlier kind explains the later ones, also those of other ranks."""

    FORWARD = auto()
    GONE_FROM_FORWARD = auto()  # Only the first run had it.
    LOSS = auto()
    BACKWARD = auto()
    GONE_FROM_BACKWARD = auto()


class Fault(NamedTuple):
    kind: Kind
    rank: int
    micro_batch: int
    forward: int = 0  # This is its index among those that the rank has kept.
    place: str = ""
    module: str | None = None
    rows: tuple[int, ...] = ()
    position: int | None = None


@dataclass
class Account:
    rank: int
    host: str
    faults: list[Fault] = field(default_factory=list)
    failure: str = ""  # It says why some forward was not run again.
    doubt: str = ""  # It says why the second run may differ from the first.
    # The forward changes something, or further ones have followed it. A match on any rank shows that this is harmless.
    has_state: bool = False
    # The forward may have got data past its inputs and weights. No match rules that out, as only that data may be bad.
    has_other_inputs: bool = False
    matches: int = 0  # So many forwards came out finite, and as in the first run.


def unknown(step: int, reason: str) -> Incident:
    return Incident(step, "unknown", text=f"Whether it repeats is unknown: {reason}.")


def judge(step: int, fault: Fault | None, accounts: Sequence[Account], peers: Sequence[Account]) -> Incident:
    """`fault` is the first of all. `peers` have run its inputs too."""
    failure = next((each.failure for each in accounts if each.failure), "")
    doubt = failure or next((each.doubt for each in accounts if each.doubt), "")
    if fault is None:
        return unknown(step, doubt or "no rank has it on its own, so it may come from their sum or the script's edits")
    own = next(each for each in accounts if each.rank == fault.rank)
    rank, batch = f"rank {fault.rank} (host {inert(own.host)})", f"micro-batch {fault.micro_batch}"
    alike = [it.rank for it in accounts if it.rank != fault.rank and it.faults and min(it.faults).kind is fault.kind]
    if fault.kind in (Kind.GONE_FROM_FORWARD, Kind.GONE_FROM_BACKWARD):
        if own.has_other_inputs or (own.has_state and not any(each.matches for each in accounts)):
            doubt = doubt or "it is gone, but the model may have a state besides its inputs that has changed since"
        if alike:
            doubt = doubt or "several ranks had it at once, and none has it in a second run"
        if doubt:
            return unknown(step, doubt)
        lines = [
            f"It did not repeat. It arose on {rank}, in the "
            f"{'forward' if fault.kind is Kind.GONE_FROM_FORWARD else 'backward'} of {batch}.",
            "The same inputs and weights now give finite values, so suspect that device, or a kernel with a race.",
        ]
        return Incident(step, "transient", fault.rank, own.host, fault.micro_batch, text=NEXT_LINE.join(lines))
    if fault.kind is Kind.LOSS and failure:
        return unknown(step, failure)

    rows, last = fault.rows, [f"It also repeats on {name_ranks(alike)}, with other inputs."] if alike else []
    also = [each.rank for each in peers if any(it.kind is fault.kind for it in each.faults)]
    if also:
        last.append(f"The same inputs give it on {name_ranks(also)} too, so look at the data and the model.")
    elif peers and not (doubt or alike or any(each.failure or each.doubt for each in peers)):
        # The peers have got only the inputs, so they cannot single out the device.
        others = name_ranks([each.rank for each in peers])
        suspect = f"the state that the model keeps, or the device of {rank}"
        last.append(f"The same inputs give finite values on {others}, so suspect {suspect}.")
    elif fault.kind is not Kind.LOSS:
        last.append("No other rank could confirm it, so it may be the data or the device.")
    where = f", {name_ranks(rows).replace('rank', 'row')}" if rows else ""
    where += f", from token position {fault.position}" if rows and fault.position is not None else ""
    lines = [f"It repeats on rank {fault.rank}, in {batch}{where}.", f"It first appears in {fault.place}.", *last]
    return Incident(step, "repeats", fault.rank, own.host, fault.micro_batch, rows, fault.module, NEXT_LINE.join(lines))
