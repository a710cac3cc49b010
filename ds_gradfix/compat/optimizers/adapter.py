"""What every optimizer family looks like to a patch, and the part of a step's way that they all share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...run_info import Family, OptimizerKind, Role
from ...step import Gradient, History, Listener, Phase, Rule, Step
from ...utils.introspection import has_own, learning_rate_of
from ...utils.lazy import torch
from .. import parallel
from ..engine import Engine
from ..hooks import points
from ..hooks.call import Call
from ..hooks.calls import InnerStep, ScaleUpdate
from ..hooks.points import HookPoint, Hooks
from ..training_loop import preparing
from . import together

if TYPE_CHECKING:
    from torch import Tensor


class MasterSlice(NamedTuple):
    """The part of a parameter that this rank updates, and where it lies in a tensor of the inner optimizer."""

    param: Any
    group: int
    master: Any
    start: int
    length: int
    param_start: int

    def of(self, flat: Any) -> Any:
        """This slice of the master, or of a tensor that is laid out like it. A whole one keeps its shape."""
        tensor = flat.detach()
        return tensor if tensor.numel() == self.length else tensor.view(-1).narrow(0, self.start, self.length)


def slices_of_partition(
    params: Iterable[Any], group: int, flat_weights: Any, master: Any, partition: int
) -> Iterator[MasterSlice]:
    """For parameters that are views of one flat buffer. Their addresses allow for any order and padding.

    So they must be read before the script runs, which may move a parameter's data.
    """
    first = partition * master.numel()
    for param in params:
        offset = (param.data_ptr() - flat_weights.data_ptr()) // flat_weights.element_size()
        begin, end = max(offset, first), min(offset + param.numel(), first + master.numel())
        if begin < end:
            yield MasterSlice(param, group, master, begin - first, end - begin, begin - offset)


def full_size(param: Any) -> int:
    return int(param.ds_numel if hasattr(param, "ds_numel") else param.numel())


class OptimizerAdapter(ABC):
    """It may be made before the wrapper's __init__ has run, so it reads nothing of that until it is asked."""

    family: ClassVar[Family]
    step_point: ClassVar[HookPoint[Call, OptimizerAdapter]] = points.OPTIMIZER_STEP
    shards_gradients: ClassVar[bool] = False  # each rank has only its own part of the final gradients
    partitioned: ClassVar[bool] = False  # each rank updates its own part of the weights

    def __init__(self, engine: Engine, wrapper: Any) -> None:
        self.engine = engine
        self.wrapper = wrapper  # DeepSpeed's object, for compat/ alone
        self.training_loop = preparing.get()
        self.history = History()
        self._rules: Sequence[Rule] = ()
        self._listeners: Mapping[Phase, Sequence[Listener]] = {}
        self.roles_disabled: Collection[Role] = ()
        self.muon_in_step = False  # the gradient stays a gradient until the inner step
        self.step = Step(self._final_gradients)
        # Whether all ranks are known to be in this step, save or load. Only then may we add a collective.
        self.ranks_are_together = False
        self.shared_steps = 0
        self.has_stepped_apart = False  # The replicas may then differ on purpose.
        self.has_reduced = False
        self._master_slices: list[MasterSlice] = []
        self._sliced_masters: list[Any] = []
        self._note_given_optimizer()

    def _note_given_optimizer(self) -> None:
        """A wrapper is about to replace its parameters and its state."""
        given = self.engine.user_optimizer
        self.had_state_before_build = bool(getattr(given, "state", None))
        self._groups_given = [set(group["params"]) for group in given.param_groups]

    def serve(
        self, rules: Sequence[Rule], listeners: Mapping[Phase, Sequence[Listener]], roles_disabled: Collection[Role]
    ) -> None:
        """Once the engine is built. Without rules, only DeepSpeed itself skips a step."""
        self._rules, self._listeners, self.roles_disabled = rules, listeners, roles_disabled
        self._renew_step()
        self.clear_verdict()  # accelerate looks once, now, for whether the flag exists

    @cached_property
    def kind(self) -> OptimizerKind:
        return OptimizerKind.of(type(self.engine.user_optimizer).__name__)

    @property
    def inner(self) -> Any:
        """The user's own optimizer."""
        return self.wrapper.optimizer

    @property
    def inner_optimizers(self) -> list[Any]:
        return [self.inner]

    def stepped_masters(self) -> Iterator[tuple[Any, dict[str, Any], Any]]:
        """At the inner step: each master that is about to be stepped, after its optimizer and its group."""
        return ((self.inner, group, master) for group in self.inner.param_groups for master in group["params"])

    @property
    def clip_limit(self) -> float:
        """The limit that the next step will use; 0 for none."""
        return float(self.wrapper.clip_grad)

    def set_clip_limit(self, limit: float) -> None:
        self.wrapper.clip_grad = limit

    @property
    def loss_scale(self) -> float:
        return 1.0

    @property
    def lowest_loss_scale(self) -> float | None:
        """None unless the scale is dynamic."""
        return None

    def without_error_at_lowest_scale(self) -> AbstractContextManager[bool]:
        """Yields whether DeepSpeed would have raised it for this overflow."""
        return nullcontext(False)

    @property
    def scales_loss(self) -> bool:
        return self.lowest_loss_scale is not None or self.loss_scale != 1 or bool(self.engine.raw.fp16_enabled())

    @cached_property
    def tensor_parallel(self) -> bool:
        return parallel.tensor_parallel_size(self.engine) > 1

    @cached_property
    def has_replicas(self) -> bool:
        return parallel.data_parallel_size(self.engine) > 1

    @property
    def master_slices(self) -> list[MasterSlice]:
        self.find_master_slices()
        return self._master_slices

    def find_master_slices(self) -> None:
        """Anew whenever the masters are others: BAdam rebuilds them, and a plain optimizer can be given more."""
        masters = self.masters()
        if list(map(id, masters)) != list(map(id, self._sliced_masters)):
            self._master_slices, self._sliced_masters = list(self._slice_masters()), masters

    def masters(self) -> list[Any]:
        """The tensors that the inner optimizer steps."""
        return [master for group in self.inner.param_groups for master in group["params"]]

    def parameters(self) -> list[Any]:
        """The model's parameters that the optimizer has taken on, on any data-parallel rank."""
        return list(chain.from_iterable(self.parameter_groups()))

    def discard_gradients(self, params: list[Any]) -> None:  # noqa: B027
        """Takes whatever is left of these parameters' gradients out of the coming step and its norm."""

    def rescaled(self, ratio: float) -> None:  # noqa: B027
        """Called when the loss scale has changed at a moment that DeepSpeed does not expect."""

    def optimized_parameters(self) -> list[Any]:
        return self.parameters()

    def group_given_by_script(self, param: Any, group_count: int) -> int | None:
        """The index of the group that the script put it into. None if groups have come or gone since."""
        groups = self._groups_given if len(self._groups_given) == group_count else []
        return next((index for index, group in enumerate(groups) if param in group), None)

    def own_weight(self, param: Any) -> tuple[Any, int, bool]:
        """This rank's part, or None if that is on disk; its start; and whether the replicas hold the same."""
        return param, 0, True

    def weight_of(self, piece: MasterSlice) -> Any:
        """The part of the model's weight that this slice is the master of, or None if that is on disk."""
        weight, start, _ = self.own_weight(piece.param)
        if weight is None or weight.numel() == piece.length:
            return weight
        return weight.detach().reshape(-1).narrow(0, piece.param_start - start, piece.length)

    def write_marks(self) -> list[int]:
        """For each of parameters(), a number that grows with every write in place, other than through `.data`."""
        return [param._version for group in self.parameter_groups() for param in group]

    def edited_weight(self, piece: MasterSlice) -> Any:
        """Like weight_of(), after a script has written to the parameter."""
        return self.weight_of(piece)

    def gathered_dtype(self, param: Any) -> Any:
        """What the weight is rounded to on its way between the ranks."""
        return param.dtype

    def partition_group(self, index: int) -> Any:
        """The ranks that share out the master of this index. Only for a partitioned family."""
        return self.wrapper.real_dp_process_group[index]

    def is_on_disk(self, piece: MasterSlice) -> bool:
        """Between steps."""
        return False

    def editable_gradients(self, reduced: bool) -> list[Gradient]:
        """What a script can change between a backward and the step. `reduced` is for the step's last backward."""
        return [Gradient(param, param.grad) for param in self.parameters() if param.grad is not None]

    def learning_rates(self) -> dict[Any, float]:
        """By master, for the groups that the inner optimizer is about to step."""
        return {master: learning_rate_of(group) for _, group, master in self.stepped_masters()}

    def received_gradients(self) -> list[Gradient]:
        """At the inner step: what the optimizer has been given, unscaled and clipped, for the groups that it steps."""
        stepping = self.learning_rates()
        pieces = (piece for piece in self.master_slices if piece.master in stepping and piece.master.grad is not None)
        return [Gradient(piece.param, piece.of(piece.master.grad), piece.param_start) for piece in pieces]

    # The step's way through its phases. A family adds how it comes by the norm, and how it skips.

    def outer_hooks(self) -> Hooks:
        """These stand outside every patch."""
        return [
            points.MODEL_STEP.on(_record),
            self.step_point.on(_begin_and_finish),
            points.UPDATE_SCALE.on(_heed_overflow),
            points.INNER_STEP.on(_update_unless_skipped),
            *together.hooks_outside_patches(self),
        ]

    def inner_hooks(self) -> Hooks:
        """These stand inside every patch."""
        return [self.step_point.on(_gradients_are_final)]

    @property
    def coming_step_is_shared(self) -> bool:
        """With the reduction off, a replica may take any number of steps of its own, as in local SGD."""
        return self.partitioned or self.has_reduced or self.kind.compresses or not self.has_replicas

    @property
    def has_rules(self) -> bool:
        return bool(self._rules)

    @property
    def verdict_is_pending(self) -> bool:
        """Whether it is to come from inside the user's optimizer."""
        return False

    @property
    def has_own_clipping(self) -> bool:
        """Whether the script has replaced DeepSpeed's."""
        return has_own(self.wrapper, "unscale_and_clip_grads", "scaled_global_norm", "_get_norm_groups")

    @property
    def found_overflow(self) -> bool:
        """DeepSpeed's own finding in this step."""
        return bool(getattr(self.wrapper, "overflow", False))

    def stocks_norm_tensor(self) -> Tensor | None:
        """After a step: a tensor like the norm that stock would report, or None where that is no tensor."""
        norm = self.engine.reported_norm
        return norm if torch.is_tensor(norm) else None

    def decide(self, found_bad: bool = False) -> None:
        if self.step.phase < Phase.VERDICT:
            self.step.take_verdict(found_bad)
            self._show_verdict(self.step.skipped)

    def clear_verdict(self) -> None:
        """Outside fp16 DeepSpeed never lowers its flag, and would skip from here on."""
        self._show_verdict(False)

    def _show_verdict(self, skipped: bool) -> None:
        """DeepSpeed's own flag, by which the engine, accelerate and Trainer hold the scheduler."""
        if self._rules and not isinstance(getattr(type(self.wrapper), "overflow", None), property):
            self.wrapper.overflow = skipped

    def _renew_step(self) -> None:
        self.step = Step(self._final_gradients, self._rules, self._listeners)

    def _begin_step(self) -> None:
        if self.step.phase > Phase.BACKWARD:  # a script has stepped the wrapper itself, or a step has raised
            self._renew_step()
        self.step.begin(self.engine.steps_taken + 1, self.clip_limit, self.loss_scale, self.scales_loss)
        self.ranks_are_together, self.has_reduced = self.coming_step_is_shared, False
        self.has_stepped_apart |= not self.ranks_are_together
        self.step.shared_number = self.shared_steps + 1 if self.ranks_are_together else 0
        self.step.typical_norm, self.step.norm_is_shared = self.history.recent.typical, self._norm_is_shared()
        self.clear_verdict()

    def _norm_is_shared(self) -> bool:
        """With model parallelism or BF16_Optimizer, it takes the patches for that."""
        engine = self.engine
        is_split = engine.is_pipeline or engine.has_experts or self.tensor_parallel or self.family is Family.BF16
        if is_split and not (self.has_rules and {Role.EQUAL_NORMS, Role.WHOLE_NORM}.isdisjoint(self.roles_disabled)):
            return False
        return self.ranks_are_together and engine.reduces_gradients and not self.kind.compresses

    @abstractmethod
    def parameter_groups(self) -> list[list[Any]]: ...

    @abstractmethod
    def _final_gradients(self) -> list[Gradient]: ...

    @abstractmethod
    def _slice_masters(self) -> Iterator[MasterSlice]: ...


def _record(model_step: Call, adapter: OptimizerAdapter) -> object:
    result = model_step.proceed()
    step = adapter.step
    if step.phase is Phase.DONE:  # a subclass may have left the optimizer's step out
        adapter.shared_steps = step.shared_number or adapter.shared_steps
        adapter.history.add(step, adapter.engine.steps_skipped)
        if adapter.engine.has_monitors:
            adapter.engine.write_to_monitors(adapter.history.logged_values())
        try:
            step.advance(Phase.RECORDED)
        finally:
            adapter.ranks_are_together = False
        adapter._renew_step()
    return result


def _begin_and_finish(step: Call, adapter: OptimizerAdapter) -> object:
    adapter._begin_step()
    try:
        result = step.proceed()
    except BaseException:
        adapter._renew_step()
        raise
    adapter.decide(adapter.found_overflow)
    adapter.step.advance(Phase.DONE)
    return result


def _gradients_are_final(step: Call, adapter: OptimizerAdapter) -> object:
    adapter.step.advance(Phase.GRADIENTS_FINAL)
    return step.proceed()


def _heed_overflow(update: ScaleUpdate, adapter: OptimizerAdapter) -> object:
    """DeepSpeed's own scan has had its say, and on an overflow this is the last moment at which gradients exist."""
    if update.overflow and adapter.step.under_way:
        adapter.decide(found_bad=True)
    return update.proceed()


def _update_unless_skipped(inner_step: InnerStep, adapter: OptimizerAdapter) -> object:
    """The one skip of a run without a wrapper. The wrappers do not come here in a skipped step."""
    if not adapter.verdict_is_pending:
        adapter.decide()
    return None if adapter.step.skipped else inner_step.proceed()
