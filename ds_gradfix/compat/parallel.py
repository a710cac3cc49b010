"""An engine's process groups, the collectives over them, and a gradient norm that is right across all of them.

A replica is one whole copy of the model, with all its pipeline stages and tensor-parallel ranks. A collective "over
replicas" spans the data-parallel group, and one "everywhere" spans all ranks that train the model.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from ..step import Gradient
from ..utils import rendezvous
from ..utils.lazy import accelerator, dist, groups, torch
from ..utils.shadow import shadowed
from ..utils.tensors import sum_of_squares
from ..utils.types import ProcessGroup, Tensor
from .engine import Engine

Item = TypeVar("Item")
Row = TypeVar("Row", bound="int | Sequence[int]")
Operation = Literal["SUM", "MAX", "MIN"]

# Above this, the sum of squares no longer fits in fp32.
LARGEST_NORM = math.sqrt(3.4028234663852886e38)

_pending_vote: ContextVar[Callable[[], None] | None] = ContextVar("ds_gradfix_pending_vote", default=None)


@contextmanager
def after_vote(vote: Callable[[], None]) -> Iterator[None]:
    """Calls `vote` once: just before the block's first collective, or at its end if there is none.

    Each function here allocates all that it sends before the vote, so that no rank can run out of memory in between.
    """
    token = _pending_vote.set(vote)
    try:
        yield
        _hold_vote()
    finally:
        _pending_vote.reset(token)


def _hold_vote() -> None:
    if (vote := _pending_vote.get()) is not None:
        _pending_vote.set(None)
        vote()


def _all_reduce(values: Tensor, operation: Operation, group: ProcessGroup) -> Tensor:
    _hold_vote()
    if dist.get_world_size(group) > 1 and values.numel():
        dist.all_reduce(values, op=getattr(dist.ReduceOp, operation), group=group)
    return values


def _ask_mpu(engine: Engine, names: Sequence[str], default: Item) -> Item:
    """Megatron, the pipeline grid and DeepSpeed's own groups name the same things differently."""
    mpu = engine.raw.mpu
    if mpu is None or hasattr(mpu, "initialize_sequence_parallel"):
        return default
    return next((getattr(mpu, name)() for name in names if hasattr(mpu, name)), default)


def _ask_tensor_parallel(engine: Engine, what: str, default: int) -> int:
    kinds = ("tensor_model_parallel", "slice_parallel", "model_parallel")
    return int(_ask_mpu(engine, [f"get_{kind}_{what}" for kind in kinds], default))


def tensor_parallel_size(engine: Engine) -> int:
    return _ask_tensor_parallel(engine, "world_size", 1)


def tensor_parallel_rank(engine: Engine) -> int:
    return _ask_tensor_parallel(engine, "rank", 0)


def sequence_parallel_size(engine: Engine) -> int:
    return int(vars(engine.raw).get("sequence_parallel_size", 1))


def data_parallel_group(engine: Engine) -> ProcessGroup:
    """Returns the ranks over which dense gradients are reduced."""
    raw = engine.raw
    return raw.mpu.get_data_parallel_group() if raw.pipeline_parallelism else raw.seq_data_parallel_group


def data_parallel_size(engine: Engine) -> int:
    return dist.get_world_size(data_parallel_group(engine))


def data_parallel_rank(engine: Engine) -> int:
    return dist.get_rank(data_parallel_group(engine))


def script_gives_data_parallel_group(engine: Engine) -> bool:
    """A Megatron-style mpu has such a group, and that of DeepSpeed's Ulysses has none."""
    return hasattr(engine.raw.mpu, "get_data_parallel_group")


def sequence_ranks_taken_as_replicas(engine: Engine) -> AbstractContextManager[None]:
    return shadowed(engine.raw.mpu, get_data_parallel_group=lambda *args, **kwargs: data_parallel_group(engine))


def own_rank() -> int:
    return dist.get_rank()


def ranks_in(group: ProcessGroup) -> list[int]:
    return [dist.get_global_rank(group, index) for index in range(dist.get_world_size(group))]


def is_expert(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def expert_group_of(param: Any) -> str:
    return str(param.group_name)


def expert_replica_group(name: str) -> ProcessGroup:
    return groups._get_expert_data_parallel_group(name)


def replica_group(engine: Engine, param: Tensor) -> ProcessGroup:
    """Returns the ranks that hold this same parameter."""
    if is_expert(param):
        return expert_replica_group(expert_group_of(param))
    return data_parallel_group(engine)


def is_first_copy(engine: Engine, param: Tensor) -> bool:
    return dist.get_rank(replica_group(engine, param)) == 0


def is_partitioned_past_replicas(engine: Engine, param: Tensor) -> bool:
    """zero.Init knows nothing of AutoTP, and spreads a parameter over the tensor-parallel ranks too."""
    if not hasattr(param, "ds_process_group"):
        return False
    return dist.get_world_size(param.ds_process_group) > data_parallel_size(engine)


def is_sliced(param: Tensor) -> bool:
    """Returns whether the other tensor-parallel ranks hold other values under the parameter's name."""
    marked = getattr(param, "model_parallel", False) or getattr(param, "tensor_model_parallel", False)
    return bool(marked) or is_expert(param)


def uses_autotp(engine: Engine) -> bool:
    """Only under AutoTP does DeepSpeed itself set the marks that is_sliced() reads, so that none is missing."""
    return tensor_parallel_size(engine) > 1 and engine.section("tensor_parallel").get("autotp_size", 0) > 1


def counts_in_norm(param: Tensor, tensor_rank: int) -> bool:
    """Returns False for a copy that another pipeline stage or tensor-parallel rank counts."""
    if getattr(param, "ds_pipe_replicated", False):
        return False
    return tensor_rank == 0 or is_sliced(param)


def counts_here(engine: Engine, param: Tensor) -> bool:
    return counts_in_norm(param, tensor_parallel_rank(engine))


def tied_weights(engine: Engine) -> dict[Tensor, ProcessGroup]:
    """Maps each weight that several pipeline stages share to the group of those stages."""
    return dict(engine.raw.module.get_tied_weights_and_groups()) if engine.is_pipeline else {}


def speaks_for_stage(engine: Engine) -> bool:
    return data_parallel_rank(engine) == 0 and tensor_parallel_rank(engine) == 0


def spanning_groups(engine: Engine) -> list[ProcessGroup]:
    """A collective on each of these in turn reaches every rank that trains this model."""
    spanning = (data_parallel_group(engine), _ask_mpu(engine, ["get_model_parallel_group"], None))
    return [group for group in spanning if group is not None and dist.get_world_size(group) > 1]


def _groups_of_replica(engine: Engine) -> list[ProcessGroup]:
    return [group for group in spanning_groups(engine) if group is not data_parallel_group(engine)]


def rank_count(engine: Engine) -> int:
    """Counts all ranks that train this model."""
    return math.prod(map(dist.get_world_size, spanning_groups(engine)))


def all_ranks_are_here(engine: Engine, place: str, subject: object = "") -> bool:
    """Says whether all ranks have come to this place with the same subject. One rank may ask alone."""
    with rendezvous.join_round(rank_count(engine), place) as all_have:
        return all_have(str(subject))


def reduce_everywhere(engine: Engine, values: Tensor, operation: Operation = "SUM") -> Tensor:
    for group in spanning_groups(engine):
        _all_reduce(values, operation, group)
    return values


def gather_everywhere(engine: Engine, item: Item) -> list[Item]:
    return _gather(item, spanning_groups(engine))


def gather_over_model(engine: Engine, item: Item) -> list[Item]:
    """Gathers from each pipeline stage and tensor-parallel rank of this replica."""
    return _gather(item, _groups_of_replica(engine))


def _gather(item: Item, spanned: Sequence[ProcessGroup]) -> list[Item]:
    _hold_vote()
    items = [item]
    for group in spanned:
        gathered: list[list[Item]] = [[]] * dist.get_world_size(group)
        torch.distributed.all_gather_object(gathered, items, group=group)
        items = [each for part in gathered for each in part]
    return items


def _broadcast(item: Item, spanned: Sequence[ProcessGroup], source: int = 0) -> Item:
    _hold_vote()
    holder = [item]
    for group in spanned:
        if dist.get_world_size(group) > 1:
            torch.distributed.broadcast_object_list(holder, dist.get_global_rank(group, source), group=group)
    return holder[0]


def from_first_rank(engine: Engine, item: Item) -> Item:
    return _broadcast(item, spanning_groups(engine))


def from_replica(engine: Engine, item: Item, source: int = 0) -> Item:
    return _broadcast(item, [data_parallel_group(engine)], source)


def from_rank(engine: Engine, item: Item, rank: int) -> Item:
    """`rank` is the global number of one of the replicas."""
    _hold_vote()
    holder = [item]
    torch.distributed.broadcast_object_list(holder, rank, group=data_parallel_group(engine))
    return holder[0]


def join_over_replicas(engine: Engine, part: Tensor) -> Tensor:
    """Concatenates the ranks' flat tensors of one size. They travel as bytes, which every backend takes."""
    whole = part.new_empty(data_parallel_size(engine), len(part))
    _hold_vote()
    torch.distributed.all_gather(list(whole.view(torch.uint8)), part.view(torch.uint8), data_parallel_group(engine))
    return whole.view(-1)


def _to_send(table: Tensor) -> Tensor:
    """Copies a table from the host to the accelerator. It travels in fp32, which every accelerator has."""
    return table.to(accelerator().current_device_name(), torch.float32, copy=True).contiguous()


def reduce_over_replicas(engine: Engine, table: Tensor, operation: Operation) -> Tensor:
    """Takes a table on the host, and returns a new one there."""
    return _all_reduce(_to_send(table), operation, data_parallel_group(engine)).cpu().to(table.dtype)


def sum_over_tied(engine: Engine, table: Tensor, row_of: Mapping[Tensor, int]) -> Tensor:
    """Adds up the rows of each tied weight over its stages, in place."""
    tied = tied_weights(engine)
    rows = [table[row_of[weight]] if weight in row_of else table.new_zeros(table.shape[1]) for weight in tied]
    sent = list(map(_to_send, rows))
    sums = [_all_reduce(each, "SUM", group) for each, group in zip(sent, tied.values())]
    for row, total in zip(rows, sums):
        row.copy_(total)
    return table


def max_over_replicas(engine: Engine, flags: Sequence[Row]) -> list[Row]:
    """Takes a list of integers, or a list of such rows, and returns one of the same shape."""
    values = torch.tensor(flags, dtype=torch.int32, device=accelerator().current_device_name())
    return _all_reduce(values, "MAX", data_parallel_group(engine)).tolist()


def sum_over_replicas(engine: Engine, rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """The sums are exact."""
    values = torch.tensor(rows, dtype=torch.int64, device=accelerator().current_device_name())
    return _all_reduce(values, "SUM", data_parallel_group(engine)).tolist()


def on_any_replica(engine: Engine, condition: bool) -> bool:
    return bool(max_over_replicas(engine, [condition])[0])


def differ_among_replicas(
    engine: Engine, params: Sequence[Tensor], rows: Sequence[Sequence[int]], columns: int
) -> list[list[Tensor]]:
    """Takes a row of integers for each parameter. Lists for each column those on which the ranks disagree."""
    by_group: dict[ProcessGroup, list[int]] = defaultdict(list)
    for index, param in enumerate(params):
        by_group[replica_group(engine, param)].append(index)
    device = accelerator().current_device_name()
    tables = [torch.tensor([rows[index] for index in indices], device=device) for indices in by_group.values()]
    # The maximum of the inverted numbers gives their minimum in the same collective.
    sent = [torch.stack([numbers, ~numbers]) for numbers in tables]
    extremes = [_all_reduce(each, "MAX", group) for each, group in zip(sent, by_group)]
    differing: list[list[Tensor]] = [[] for _ in range(columns)]
    for indices, (highest, inverted_lowest) in zip(by_group.values(), extremes):
        for row, column in (highest != ~inverted_lowest).nonzero().tolist():
            differing[column].append(params[indices[row]])
    return differing


def on_any_rank(engine: Engine, condition: Tensor | bool) -> bool:
    values = condition.reshape(1) if isinstance(condition, torch.Tensor) else [condition]
    flag = torch.as_tensor(values, dtype=torch.float32, device=accelerator().current_device_name())
    return bool(reduce_everywhere(engine, flag, "MAX").item())


def _own_squares(engine: Engine, gradients: Iterable[Gradient], partitioned: bool = False) -> Tensor:
    """Returns this rank's share of the whole model's squared norm.

    With `partitioned`, each element of a gradient lies on one data-parallel rank only.
    """
    tensor_rank = tensor_parallel_rank(engine)
    dense_copies = data_parallel_size(engine)
    by_share: dict[float, list[Tensor]] = defaultdict(list)
    for param, gradient, _ in gradients:
        copies = dist.get_world_size(replica_group(engine, param)) if is_expert(param) else dense_copies
        # A share of 0 adds nothing, but still passes on a NaN or an inf.
        by_share[counts_in_norm(param, tensor_rank) / (1 if partitioned else copies)].append(gradient.detach())
    return sum((share * sum_of_squares(each) for share, each in by_share.items()), sum_of_squares([]))


def global_norm(engine: Engine, gradients: Iterable[Gradient]) -> float:
    """Takes gradients that were reduced. Every rank gets the same value."""
    total = _own_squares(engine, gradients).reshape(1)
    return combine_norms([math.sqrt(reduce_everywhere(engine, total).item())])


def norm_of_replica(engine: Engine, gradients: Iterable[Gradient]) -> float:
    """Takes gradients that were not reduced. The other replicas need not be in a step at all."""
    total = _own_squares(engine, gradients, partitioned=True).reshape(1)
    for group in _groups_of_replica(engine):
        _all_reduce(total, "SUM", group)
    return combine_norms([math.sqrt(total.item())])


def combine_norms(norms: Sequence[float]) -> float:
    """Returns inf if any part is NaN, inf or DeepSpeed's marker -1, or if the whole overflows fp32."""
    total = math.hypot(*norms)
    return total if all(norm >= 0 for norm in norms) and total < LARGEST_NORM else math.inf
