"""Reads each parameter group's settings and step counts, and compares them across a resume."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from ...compat import parallel
from ...compat.optimizers.adapter import OptimizerAdapter
from ...fingerprint.layout import Exchange
from ...fingerprint.parameter_stats import plain_name
from ...terminal import inert
from ...utils.lazy import torch
from ...utils.naming import grouped
from ...utils.tensors import read_numbers
from ...utils.types import Tensor
from ..state_file import Group

STEP_COUNT, MISSED = "step count", "count of missed steps"
# These choose a kernel or follow from the optimizer's class, and a script may resume with others.
_NO_SETTINGS = ("params", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")


class Groups(NamedTuple):
    of_first: list[Group]  # These are the first replica's, from all its pipeline stages.
    are_alike: bool  # Every replica has the same.


class Difference(NamedTuple):
    key: str
    names: list[str]
    text: str
    may_be_meant: bool


def own_groups(adapter: OptimizerAdapter, names: Mapping[Tensor, str]) -> list[Group]:
    """Return this rank's groups, without a collective."""
    groups, masters = adapter.inner.param_groups, adapter.masters()
    members: Sequence[Sequence[Tensor]] = adapter.parameter_groups()
    if not adapter.has_flat_masters:
        masters, members = [it.master for it in adapter.master_slices], [[it.param] for it in adapter.master_slices]
    states = [getattr(inner, "state", {}) for inner in adapter.inner_optimizers]
    steps = ([it[master]["step"] for it in states if _is_number(it.get(master, {}).get("step"))] for master in masters)
    found = [Group({key: it for key in group if (it := _setting(key, group[key])) is not None}, {}) for group in groups]
    index_of = {master: index for index, group in enumerate(groups) for master in group["params"]}
    for master, params, count in zip(masters, members, read_numbers([each[-1] if each else 0 for each in steps])):
        for param in (each for each in params if each in names):
            # ZeRO-3 leaves the groups empty between steps.
            index = index_of[master] if master in index_of else adapter.group_given_by_script(param, len(groups))
            if index is not None:
                found[index].steps[plain_name(names[param])] = [int(count), adapter.usage.missed[param]]
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1)


def _setting(key: object, value: Any) -> list[float] | None:
    values = value if isinstance(value, (tuple, list)) else [value]
    if not isinstance(key, str) or key in _NO_SETTINGS or not values or not all(map(_is_number, values)):
        return None
    return numbers if all(map(math.isfinite, numbers := list(map(float, values)))) else None


def join_groups(exchange: Exchange, adapter: OptimizerAdapter, own: list[Group]) -> Groups:
    digest = zlib.crc32(json.dumps(own, sort_keys=True).encode()) >> 1
    highest, lowest_negated = exchange(parallel.max_over_replicas, [digest, -digest])
    sent = own if parallel.tensor_parallel_rank(adapter.engine) == 0 else [], highest == -lowest_negated
    stages = exchange(parallel.gather_over_model, sent)
    return Groups([group for groups, _ in stages for group in groups], all(are_alike for _, are_alike in stages))


def missed_by_name(groups: Sequence[Group]) -> dict[str, int]:
    return {name: missed for group in groups for name, (_, missed) in group.steps.items()}


def _by_name(groups: Sequence[Group]) -> dict[str, dict[str, list[float]]]:
    return {
        name: {**group.settings, STEP_COUNT: [count], MISSED: [missed]}
        for group in groups
        for name, (count, missed) in group.steps.items()
    }


def differences(saved: Sequence[Group], before: Groups, loaded: Groups, share_counts: bool) -> Iterator[Difference]:
    """The script may mean one if it has merged groups that differed, or if the load has left its setting alone."""
    then, earlier, now = map(_by_name, (saved, before.of_first, loaded.of_first))
    if not loaded.are_alike:
        yield Difference("ranks", [], "settings or step counts differ between the ranks", not before.are_alike)
    for group in loaded.of_first:
        names = [name for name in group.steps if name in then]
        for key in (*group.settings, STEP_COUNT, MISSED):
            held = {name: then[name][key] for name in names if key in then[name]}
            if not (wrong := [name for name in held if not _are_close(held[name], now[name][key])]):
                continue
            is_shared = key in group.settings or (key == STEP_COUNT and share_counts)
            is_merged = is_shared and not all(_are_close(each, held[wrong[0]]) for each in held.values())
            is_kept = key in group.settings and all(earlier.get(it, {}).get(key) == now[it][key] for it in wrong)
            got, wanted = (", ".join(f"{each:.10g}" for each in it[wrong[0]][key]) for it in (now, then))
            text = f"{inert(key)} is {got} for {grouped(wrong)}, and was saved as {wanted}"
            yield Difference(key, wrong, text, is_merged or is_kept)


def _are_close(one: Sequence[float], other: Sequence[float]) -> bool:
    """A setting may pass through a tensor in fp32."""
    return len(one) == len(other) and all(math.isclose(*pair, rel_tol=1e-7) for pair in zip(one, other))
