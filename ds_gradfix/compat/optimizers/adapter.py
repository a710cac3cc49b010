"""What patches and callbacks see of an optimizer, whichever class DeepSpeed has wrapped around it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, ClassVar, NamedTuple

from ...run_info import OptimizerKind
from ...step import Gradient
from ...utils.introspection import learning_rate_of, script_overrides
from ...utils.lazy import dist, torch
from ...utils.types import Dtype, Optimizer, ProcessGroup, Tensor
from ..engine import Engine
from ..hooks.call import Call, Chain, run_chain
from ..training_loop import preparing
from .step_owner import StepOwner
from .usage import Usage


class MasterSlice(NamedTuple):
    """The part of a parameter that this rank updates.

    Its `length` elements begin at `param_start` in the flattened parameter, and at `start` in the master weights.
    """

    param: Tensor
    group: int
    master: Tensor
    start: int
    length: int
    param_start: int

    def of(self, flat: Tensor) -> Tensor:
        """Cuts this slice out of `master`, or of a tensor that is laid out like it. A whole one keeps its shape."""
        tensor = flat.detach()
        return tensor if tensor.numel() == self.length else tensor.view(-1).narrow(0, self.start, self.length)

    def cut_from(self, whole: Tensor) -> Tensor:
        """Cuts this slice out of a tensor that is shaped like the parameter."""
        return whole.detach().reshape(-1).narrow(0, self.param_start, self.length)

    @property
    def gradient(self) -> Tensor:
        assert self.master.grad is not None
        return self.of(self.master.grad)


def full_size(param: Tensor) -> int:
    return int(param.ds_numel if hasattr(param, "ds_numel") else param.numel())


class OptimizerAdapter(StepOwner):
    """Gives access to one engine's parameters, master weights and gradients. Each family has a subclass.

    The wrapper is DeepSpeed's optimizer, and the inner optimizer is the user's, which the wrapper steps. A "master" is
    one tensor of master weights, often a flat one for many parameters. Without a wrapper, it is the parameter itself.

    An adapter may be made before the wrapper's __init__ has run, so it reads nothing from it until it is asked.
    """

    shards_gradients: ClassVar[bool] = False  # Each rank has only its own part of the final gradients.
    has_flat_masters: ClassVar[bool] = True  # Otherwise each parameter has a master and a step count of its own.

    def __init__(self, engine: Engine, wrapper: Any) -> None:
        super().__init__(engine, wrapper)
        self.training_loop = preparing.get()
        self.muon_in_step = False  # If set, Muon's gradients are not orthogonalised before the inner step.
        self.widens_reduction = False  # The audit has turned the hooks of fp32_reduction.py on.
        self.around_drop: Chain = ()  # The runtime puts the hooks on DROP_SUMS here.
        self.usage = Usage()
        self._master_slices: list[MasterSlice] = []
        self._sliced_masters: list[Tensor] = []
        self._note_given_optimizer()

    def _note_given_optimizer(self) -> None:
        """A wrapper is about to replace the optimizer's parameters and its state."""
        given = self.engine.user_optimizer
        self.had_state_before_build = bool(getattr(given, "state", None))
        self._groups_given = [set(group["params"]) for group in given.param_groups]

    @property
    def inner(self) -> Optimizer:
        return self.wrapper.optimizer

    @property
    def has_wrapper(self) -> bool:
        return self.wrapper is not self.inner

    @property
    def gatherers(self) -> list[object]:
        """Returns the objects that gather ZeRO-3's weights."""
        return []

    @property
    def inner_optimizers(self) -> list[Optimizer]:
        return [self.inner]

    def stepped_masters(self) -> Iterator[tuple[Optimizer, dict[str, Any], Tensor]]:
        """At the inner step, yields each master that is about to be stepped, with its optimizer and its group."""
        return ((self.inner, group, master) for group in self.inner.param_groups for master in group["params"])

    @property
    def norms_in_a_step(self) -> int:
        """A step sums so many norms over the pipeline's stages, one by one."""
        return 1

    def set_clip_limit(self, limit: float) -> None:
        self.wrapper.clip_grad = limit

    @property
    def can_start_clipping(self) -> bool:
        """Says whether a limit that is set after the backward still gives the right update."""
        return not self.has_own_clipping

    @property
    def orthogonalises_early(self) -> bool:
        """Stock ZeRO turns Muon's gradients into its updates ahead of the step."""
        return self.kind is OptimizerKind.MUON and self.partitioned and not self.muon_in_step

    @property
    def has_own_clipping(self) -> bool:
        """Says whether the script has replaced DeepSpeed's clipping."""
        methods = "unscale_and_clip_grads", "scaled_global_norm", "_get_norm_groups", "get_grad_norm_direct"
        return script_overrides(self.wrapper, *methods)

    def stock_norm_tensor(self) -> Tensor | None:
        """After a step, returns a tensor like the norm that stock would report, or None if that is no tensor."""
        norm = self.engine.reported_norm
        return norm if torch.is_tensor(norm) else None

    def without_error_at_lowest_scale(self) -> AbstractContextManager[bool]:
        """Suppresses DeepSpeed's error for an overflow at the lowest loss scale. Yields whether it would raise."""
        return nullcontext(False)

    @property
    def master_slices(self) -> list[MasterSlice]:
        self.find_master_slices()
        return self._master_slices

    def find_master_slices(self) -> None:
        """Slices again if the masters have changed. BAdam rebuilds them, and a plain optimizer can be given more."""
        masters = self.masters()
        if list(map(id, masters)) != list(map(id, self._sliced_masters)):
            self._master_slices, self._sliced_masters = list(self._slice_masters()), masters

    def masters(self) -> list[Tensor]:
        return [master for group in self.inner.param_groups for master in group["params"]]

    def parameters(self) -> list[Tensor]:
        """Lists the model's parameters that the optimizer has taken on, on any data-parallel rank."""
        return list(chain.from_iterable(self.parameter_groups()))

    def trains_only(self, params: Iterable[Tensor]) -> bool:
        """Says whether these include every parameter that the optimizer trains."""
        trained = {id(param) for param in self.optimized_parameters() if param.requires_grad}
        return bool(trained) and trained.issubset(map(id, params))

    @property
    def may_hold_micro_batches(self) -> bool:
        """Says whether a backward of this step may be meant as a micro-batch, which zero_grad() is to leave alone."""
        engine = self.engine
        return engine.accumulates_by_script or engine.micro_batches_counted != self.step.counted_at_start

    def uncounted_sums(self) -> set[int]:
        """Returns the ids of the parameters whose gradients the wrapper has taken, unless they may be meant to stay."""
        return set()

    def has_gradients_only_for(self, keys: set[int]) -> bool:
        return self.uncounted_sums() <= keys and all(it.grad is None or id(it) in keys for it in self.parameters())

    @property
    def can_discard_parts(self) -> bool:
        """Says whether single parameters' gradients can be taken out of the sums now, by zeroing them."""
        return False

    @property
    def forgets_micro_batches(self) -> bool:
        """Says whether stock loses every backward before the last, whatever the script does."""
        return False

    def drop_sums(self) -> None:
        """Throws away what the wrapper and the patches have summed for this step outside each `.grad`."""
        run_chain(Call, self.around_drop, self, self._drop_sums, (), {})

    def _drop_sums(self) -> None:
        """Without ZeRO or BF16_Optimizer, there is no such sum."""

    def without_local_gradient(self) -> list[Tensor]:
        """Without ZeRO and before the reduction, lists the optimized parameters that no backward has reached here."""
        return [param for param in self.optimized_parameters() if param.grad is None]

    def discard_gradients(self, params: list[Tensor]) -> None:
        """Takes whatever is left of these parameters' gradients out of the coming step and its norm."""

    def rescaled(self, ratio: float) -> None:
        """Call this when the loss scale has changed at a moment that DeepSpeed does not expect."""

    def optimized_parameters(self) -> list[Tensor]:
        return self.parameters()

    def was_given_by_script(self, param: Tensor) -> bool:
        return any(param in group for group in self._groups_given)

    def group_given_by_script(self, param: Tensor, group_count: int) -> int | None:
        """Returns the index of the group that the script put it into, or None if groups have come or gone since."""
        groups = self._groups_given if len(self._groups_given) == group_count else []
        return next((index for index, group in enumerate(groups) if param in group), None)

    def own_weight(self, param: Tensor) -> tuple[Tensor | None, int, bool]:
        """Returns this rank's part (None if it is on disk), where it starts, and whether all replicas hold the same."""
        return param, 0, True

    def weight_of(self, piece: MasterSlice) -> Tensor | None:
        """Returns the part of the model's weight that this slice is the master of, or None if that is on disk."""
        weight, start, _ = self.own_weight(piece.param)
        if weight is None or weight.numel() == piece.length:
            return weight
        return weight.detach().reshape(-1).narrow(0, piece.param_start - start, piece.length)

    def own_weights(self) -> list[Tensor]:
        """Returns as few tensors as cover the weights that this rank updates, unless their data has been moved."""
        return self.parameters()

    def gathered_weights(self) -> dict[Tensor, Tensor]:
        """Returns ZeRO-3's whole copies that last between steps. A script can write to those as they are."""
        return {}

    def weight_marks(self) -> list[int]:
        """Returns numbers that change with each write in place that torch counts, and with a new tensor in `.data`."""
        return [param._version + param.data_ptr() for group in self.parameter_groups() for param in group]

    def rejoin_weights(self) -> None:
        """After a step, makes parameters whose data has been moved share it with the buffers that the step writes."""

    def _own_partitions(self, buffers: Iterable[Tensor]) -> list[Tensor]:
        sizes = (master.numel() for master in self.masters())
        ends = [(size, size * (dist.get_rank(self.partition_group(index)) + 1)) for index, size in enumerate(sizes)]
        return [flat.detach()[end - size : end] for flat, (size, end) in zip(buffers, ends)]

    def gathered_dtype(self, param: Tensor) -> Dtype:
        """The weight is rounded to this dtype on its way between the ranks."""
        return param.dtype

    def partition_group(self, index: int) -> ProcessGroup:
        """Returns the ranks that share out the master of this index. Only a partitioned family has them."""
        return self.wrapper.real_dp_process_group[index]

    def is_on_disk(self, piece: MasterSlice) -> bool:
        """Says whether NVMe offload keeps this slice's master on disk between steps."""
        return False

    def editable_gradients(self, reduced: bool) -> list[Gradient]:
        """Lists what a script can change between a backward and the step. Pass `reduced` after the last backward."""
        return [Gradient(param, param.grad) for param in self.parameters() if param.grad is not None]

    def parameters_by_group(self) -> list[list[Tensor]]:
        """Lists the model's parameters for each group of the user's optimizer."""
        return self.parameter_groups()

    def learning_rates(self) -> dict[Tensor, float]:
        """Maps each master that the inner optimizer is about to step to its learning rate."""
        return {master: learning_rate_of(group) for _, group, master in self.stepped_masters()}

    def received_gradients(self) -> list[Gradient]:
        """At the inner step, lists the unscaled and clipped gradients of the groups that the optimizer steps."""
        stepping = self.learning_rates()
        pieces = (piece for piece in self.master_slices if piece.master in stepping and piece.master.grad is not None)
        return [Gradient(piece.param, piece.gradient, piece.param_start) for piece in pieces]

    @abstractmethod
    def parameter_groups(self) -> list[list[Tensor]]: ...

    @abstractmethod
    def _slice_masters(self) -> Iterator[MasterSlice]: ...

    def _slice_partitions(self, groups: Iterable[list[Tensor]], buffers: Iterable[Tensor]) -> Iterator[MasterSlice]:
        """Slices groups whose parameters are views of one flat buffer each.

        It goes by their addresses, which allows for any order and padding. So it must run before the script can move a
        parameter's data.
        """
        for index, (params, flat, master) in enumerate(zip(groups, buffers, self.masters())):
            first = dist.get_rank(self.partition_group(index)) * master.numel()
            for param in params:
                offset = (param.data_ptr() - flat.data_ptr()) // flat.element_size()
                begin, end = max(offset, first), min(offset + param.numel(), first + master.numel())
                if begin < end:
                    yield MasterSlice(param, index, master, begin - first, end - begin, begin - offset)
