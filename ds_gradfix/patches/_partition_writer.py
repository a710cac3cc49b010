"""Carries out a write on this rank's partition, and keeps the facts by which the next forward judges it."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..compat import own_partition
from ..compat.optimizers.zero3 import number_of
from ..compat.own_partition import is_placeholder, partition_of
from ..utils.lazy import torch
from ..utils.rendezvous import default_store
from ..utils.side_stream import SideStream, seeded
from ..utils.tensors import checksum
from ..utils.types import Module, Tensor

if TYPE_CHECKING:
    from ..utils.write_watch import View

_NOTE, _DRAWS = "_ds_gradfix_writes", "_ds_gradfix_joint_draws"
# Each element is set by itself, whatever the shape. A rank then does only its own share of the work.
_ELEMENTWISE = ("normal_", "uniform_", "trunc_normal_", "fill_", "zero_", "constant_", "zeros_", "ones_")
_JOINT = ("orthogonal_", "sparse_")  # Parts of different draws would not make a right one.
_SETS = (*_ELEMENTWISE, *_JOINT, "copy_", "eye_", "dirac_", "xavier", "kaiming")
OUT_OF_REACH = "its partition is on NVMe, quantized, or laid out by MiCS"
BY_SHAPE = "the script has chosen it by the parameter's shape, which reads as [0]"
UNKNOWN = "the new values were computed from partitioned weights, which read as empty"


@dataclass
class Note:
    """What this rank has written to a parameter since its engine's last forward."""

    version: int = -1
    writes: int = 0
    first_sum: Tensor | None = None  # This is the partition's checksum from before the first write.
    has_changed: bool = False
    failure: str = ""


def _live_note(param: Tensor) -> Note | None:
    """A later write under a gather settles whatever came before."""
    note = vars(param).get(_NOTE)
    return note if note is not None and note.version == partition_of(param).version else None


def take_notes(model: Module) -> dict[str, tuple[Tensor, Note]]:
    """A rank with nothing but padding cannot tell whether its note is live, so tiny parameters are not compared."""
    notes: dict[str, tuple[Tensor, Note]] = {}
    written = {name: param for name, param in model.named_parameters() if _NOTE in vars(param)}
    for name, param in written.items():
        note, part = _live_note(param), partition_of(param)
        if note is not None and (part.is_on_all_ranks or (note.failure and part.rank == 0)):
            notes[name] = param, note
        del vars(param)[_NOTE]
    if written:
        own_partition.drop_secondary_copies(model)  # All go, since one gather cannot mix the two kinds.
    return notes


def record(param: Tensor, new: Tensor | None, failure: str = "", sets_all: bool = False) -> None:
    """Stores `new` as this rank's values, or notes why there are none."""
    note, values = _live_note(param) or Note(), partition_of(param).values
    if new is not None and values is not None:
        new = new.to(values)
        note.first_sum = checksum(values) if note.first_sum is None else note.first_sum
        values.copy_(new)
        note.has_changed = bool(checksum(values) != note.first_sum)
    note.failure = failure or ("" if sets_all else note.failure)
    note.version, note.writes = partition_of(param).version, note.writes + 1
    vars(param)[_NOTE] = note


def take_whole(param: Tensor, whole: Tensor) -> bool:
    """Returns whether the partition could be written."""
    part = partition_of(param)
    if part.values is None:
        record(param, None, OUT_OF_REACH)
    else:
        record(param, part.cut_from(whole), sets_all=True)
    return part.values is not None


def write(
    stream: SideStream,
    view: View,
    was_written: bool,
    name: str,
    operation: Callable[..., Any],
    args: tuple,
    kwargs: dict,
) -> bool:
    """Runs `operation` on a stand-in for the parameter. Returns False if that is impossible."""
    from ..utils.write_watch import view_of

    param, part = view.param, partition_of(view.param)
    tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
    sources = {id(each): source for each in tensors if (source := view_of(each, is_placeholder))}
    if any(partition_of(each.param).values is None for each in (view, *sources.values())):
        record(param, None, OUT_OF_REACH)
        return False
    plain = [each for each in tensors if id(each) not in sources]
    if any(each.is_floating_point() and not each.numel() for each in plain):
        # Otherwise it may put back what was saved, which needs no write.
        if name != "copy_" or was_written or _live_note(param):
            record(param, None, UNKNOWN)
        return False
    if name in ("__setitem__", "copy_") and any(map(_is_empty_sum, plain)) and len(part.shape) > 1:
        record(param, None, UNKNOWN)
        return True
    assert part.values is not None
    is_local = view.of is None and name in _ELEMENTWISE and not sources
    wholes = {} if is_local else {each.param: _stand_in(each.param) for each in (view, *sources.values())}
    if name in _JOINT:
        wholes[param] = wholes[param].float()  # There is no QR decomposition in half precision.
    target = part.values.to(param.device, copy=True) if is_local else view.taken_of(wholes[param])

    def known(value: object) -> object:
        found = sources.get(id(value))
        return value if found is None else found.taken_of(wholes[found.param])

    generators, seed = stream.follow(param.device, kwargs.get("generator")), stream.next_seed(part.rank)
    with seeded(generators, _first_ranks_seed(param, seed) if name in _JOINT else seed), torch.no_grad():
        operation(target, *map(known, args), **{key: known(value) for key, value in kwargs.items()})
    new = target if is_local else part.cut_from(wholes[param])
    sets = name.startswith(_SETS)
    sets_all = sets and view.of is None
    # A placeholder's mean is NaN and its norm is 0. An infinity may be meant where it is set, as in a mask.
    broken = new.isnan() if sets or name in ("__setitem__", "masked_fill_") else ~new.isfinite()
    if broken.any() and (sets_all or (broken & part.values.isfinite().to(new.device)).any()):
        record(param, None, UNKNOWN)
    else:
        record(param, new, sets_all=sets_all)
    return True


def write_through(view: View, operation: Callable[..., Any], args: tuple, kwargs: dict) -> bool:
    """Writes to a copy that was left gathered, and then takes this rank's part of it."""
    with torch.no_grad():
        operation(view.taken_of(torch.Tensor.detach(view.param)), *args, **kwargs)
        take_whole(view.param, torch.Tensor.detach(view.param))
    return True


def follow_copies(params: Iterable[Tensor]) -> None:
    """A write to a gathered copy may since have been undone in a way that is not watched, as by `_foreach_copy_`."""
    for param in filter(own_partition.is_left_gathered, params):
        if (part := partition_of(param)).values is not None:
            own = part.cut_from(torch.Tensor.detach(param)).to(part.values)
            if not part.values.equal(own):
                part.values.copy_(own)


def _is_empty_sum(value: Tensor) -> bool:
    """A sum over a placeholder gives this."""
    return value.ndim == 0 and value.is_floating_point() and not value.is_meta and bool(value == 0)


def _stand_in(param: Tensor) -> Tensor:
    """The other ranks' elements are NaN, which shows in any result that depends on them."""
    part = partition_of(param)
    assert part.values is not None
    whole = part.values.new_full(part.shape, math.nan if param.is_floating_point() else 0, device=param.device)
    part.cut_from(whole).copy_(part.values)
    return whole


def _first_ranks_seed(param: Tensor, seed: int) -> int:
    if (store := default_store()) is None:
        return 0
    vars(param)[_DRAWS] = draw = vars(param).get(_DRAWS, 0) + 1
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # A restarted job may get the same store.
    key = f"ds_gradfix/seed/{restart}/{own_partition.ranks_of(param)[0]}/{number_of(param)}/{draw}"
    if partition_of(param).rank == 0:
        store.set(key, str(seed))
    return int(store.get(key))


def announce(notes: dict[str, tuple[Tensor, Note]], step: int) -> Callable[[], bool]:
    """Tells the store what this rank has written. Returns a test of whether the next rank has told it the same.

    Each key holds the last `step` with those writes, so that a script that writes in every step adds no keys.
    """
    if (store := default_store()) is None:
        return lambda: True
    counts = [(name, note.writes) for name, (_, note) in notes.items()]
    key, own = f"ds_gradfix/writes/{hashlib.sha256(ascii(counts).encode()).hexdigest()}", torch.distributed.get_rank()
    if (earlier := store.add(f"{key}/{own}", 0)) < step:  # Another engine with the same names may be further on.
        store.add(f"{key}/{own}", step - earlier)
    ranks = own_partition.ranks_of(next(iter(notes.values()))[0])
    return lambda: store.add(f"{key}/{ranks[(ranks.index(own) + 1) % len(ranks)]}", 0) >= step
