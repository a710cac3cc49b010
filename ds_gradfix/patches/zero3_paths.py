"""ZeRO-3 gathers and reduces module by module. Ranks that run different modules wait for each other forever, or mix up
tensors of the same size. That has no repair, so we stop before the first collective that differs, and say why.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from itertools import zip_longest

from ..compat import parallel
from ..compat.hooks import Call, points
from ..compat.hooks.calls import FetchModule, GatherWeights, OfCoordinator, ReduceZero3Bucket
from ..compat.optimizers import zero3
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Harm, Run, Symptom
from ..utils.lazy import torch
from ..utils.lockstep import Account, Event, Lockstep
from ..utils.naming import grouped
from ..utils.types import Module, Tensor
from .patch import EVERY_RELEASE, Affected, Patch

# An event is one of these, followed by the numbers of the parameters or modules that it concerns.
_GATHER, _REDUCE, _COMPARE_TRACE, _END_BACKWARD, _STEP = range(5)
_DOING = ("gathers", "reduces the gradients of", "begins a new pass", "ends its backward", "takes a step")
_MOST_MODULES = 50_000  # A script may run any number of forwards without a backward.


class _Path:
    """Follows what this rank runs. Only training is checked; evaluation and generation are merely counted."""

    def __init__(self, adapter: Zero3Adapter) -> None:
        self._model = adapter.engine.model
        self.number_of = {module: number for number, module in enumerate(self._model.modules())}
        group = zero3.only_partition_group(self._model)
        self.lockstep = Lockstep([] if group is None else parallel.ranks_in(group), self._describe, self._explain)
        self.is_training = self.has_made_collectives = False
        self._micro_batches = self._backwards = 0
        self._modules: deque[tuple[int, list[int]]] = deque([(0, [])], maxlen=2)  # There is a list for each backward.
        self._previous, self._seen = 0, Counter[int]()

    def note_module(self, module: Module) -> None:
        if self.is_training and len(modules := self._modules[-1][1]) < _MOST_MODULES:
            modules.append(self.number_of.get(module, 0))

    def before(self, kind: int, numbers: Iterable[int] = ()) -> None:
        event = (kind, *numbers)
        self.has_made_collectives = True
        if not self.is_training and kind not in (_END_BACKWARD, _STEP):
            return self.lockstep.note(event)
        # A collective can come several times in a pass, and be followed by another one each time.
        self._seen[self._previous] += 1
        self.lockstep.check(event, (self._previous, self._seen[self._previous]))
        self._previous = hash(event)

    def end_backward(self) -> None:
        """The next collective may be the script's own, in which a rank could not be told from a slow one."""
        self.before(_END_BACKWARD)
        self._backwards += 1
        self._micro_batches += 1
        self._modules.append((self._backwards, []))
        self._previous, self._seen = self._micro_batches, Counter()

    def end_step(self) -> None:
        self._previous, self._seen, self._micro_batches = 0, Counter(), 0
        self.lockstep.rest()

    def run(self, call: Call, is_training: bool) -> object:
        before, self.is_training = self.is_training, is_training or self.is_training
        try:
            with self.lockstep.listening():
                return call.proceed()
        finally:
            self.is_training = before

    def _describe(self, event: Event) -> Account:
        kind, *numbers = event
        named = self._model.named_parameters() if kind in (_GATHER, _REDUCE) else ()
        what = grouped((name for name, param in named if zero3.number_of(param) in numbers), most=3)
        modules = {str(number): list(each) for number, each in self._modules.copy()}
        return {"doing": f"{_DOING[kind]} {what}".strip(), "modules": modules}

    def _explain(self, *accounts: Account) -> str:
        one, other = sorted(accounts, key=lambda account: account["rank"])
        names = [name or "the model" for name, _ in self._model.named_modules()]
        passes = (zip_longest(each, other["modules"].get(key, each)) for key, each in one["modules"].items())
        pair = next((pair for each in passes for pair in each if pair[0] != pair[1]), None)
        facts = f"Rank {one['rank']} {one['doing']}, while rank {other['rank']} {other['doing']}."
        if pair is not None:
            first, second = ("no further module" if number is None else names[number] for number in pair)
            facts = f"Rank {one['rank']} ran {first} where rank {other['rank']} ran {second}. {facts}"
        return (
            f"The ranks have taken different paths through the model, so ZeRO-3 would hang or mix up tensors. {facts} "
            "Run the same modules on every rank, if need be on a dummy input whose output is multiplied by 0. "
            "If one block chooses among its own layers, such as experts, pass its class to "
            "deepspeed.utils.set_z3_leaf_modules. Or use ZeRO-2, where the ranks may take any paths. "
            "To go on regardless, set disable=zero3-paths."
        )


class _State:
    path: _Path | None = None


def _path(call: Call, adapter: Zero3Adapter) -> _Path:
    state = call.memory(_State)
    state.path = state.path or _Path(adapter)
    return state.path


def start(built: Call, adapter: Zero3Adapter) -> object:
    """Ranks build their engines in the same order, whichever they use first."""
    _path(built, adapter)
    return built.proceed()


def follow_forward(forward: Call, adapter: Zero3Adapter) -> object:
    return _path(forward, adapter).run(forward, torch.is_grad_enabled())


def follow_backward(backward: Call, adapter: Zero3Adapter) -> object:
    path = _path(backward, adapter)
    path.has_made_collectives = False
    result = path.run(backward, True)
    if path.has_made_collectives:
        path.end_backward()
    return result


def follow_step(step: Call, adapter: Zero3Adapter) -> object:
    path = _path(step, adapter)
    path.before(_STEP)
    try:
        return path.run(step, False)
    finally:
        path.end_step()


def note_module(fetch: FetchModule, adapter: Zero3Adapter) -> object:
    _path(fetch, adapter).note_module(fetch.module)
    return fetch.proceed()


def _check(call: Call, adapter: Zero3Adapter, kind: int, params: list[Tensor]) -> object:
    if params:
        _path(call, adapter).before(kind, sorted(map(zero3.number_of, params)))
    return call.proceed()


def check_gather(gather: GatherWeights, adapter: Zero3Adapter) -> object:
    return _check(gather, adapter, _GATHER, list(filter(zero3.needs_gather, gather.params)))


def check_reduction(reduce: ReduceZero3Bucket, adapter: Zero3Adapter) -> object:
    return _check(reduce, adapter, _REDUCE, adapter.params_in_bucket(reduce.dtype))


def check_trace(reset: OfCoordinator, adapter: Zero3Adapter) -> object:
    if (modules := zero3.trace_to_compare(reset.coordinator)) is not None:
        path = _path(reset, adapter)
        path.before(_COMPARE_TRACE, (path.number_of.get(module, 0) for module in modules))
    return reset.proceed()


def _gathers_from_all_ranks(run: Run) -> bool:
    """Under hpZ, one host may run more forwards than another."""
    return run.family is Family.ZERO3 and not run.hpz


PATCH = Patch(
    name="zero3-paths",
    summary="Ranks that run different modules hang or mix up tensors, and no error says which.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "ZeRO-3 without zero_hpz_partition_size",
            _gathers_from_all_ranks,
            [
                points.BUILT.on(start, only=Zero3Adapter),
                points.FORWARD.on(follow_forward, only=Zero3Adapter),
                points.BACKWARD.on(follow_backward, only=Zero3Adapter),
                points.MODEL_STEP.on(follow_step, only=Zero3Adapter),
                points.FETCH_MODULE.on(note_module),
                points.GATHER_WEIGHTS.on(check_gather),
                points.ZERO3_REDUCE_BUCKET.on(check_reduction),
                points.RESET_TRACE.on(check_trace),
            ],
        ),
    ),
    precondition="a rank leaves out a module, or runs them in another order",
    symptoms=(Symptom.ORDER,),
    harm=Harm.CRASH,
    only_explains=True,
)
