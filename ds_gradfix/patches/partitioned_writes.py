"""ZeRO-3 leaves an empty placeholder in each parameter. A write to that is lost, or fails on the shape."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ..compat import own_partition
from ..compat.hooks import Call, points, process
from ..compat.hooks.calls import OfModel, OfParameter
from ..compat.optimizers.zero3 import Zero3Adapter
from ..compat.own_partition import BEFORE_FORWARD, is_partitioned, is_placeholder, partition_of
from ..errors import GradfixError
from ..run_info import Family
from ..utils.lazy import accelerator, torch
from ..utils.naming import grouped
from ..utils.overrides import overridden, redirected
from ..utils.shadow import InstanceWrapper
from ..utils.side_stream import SideStream
from ..utils.types import Module, Tensor
from . import _partition_writer as writer
from .patch import EVERY_RELEASE, Affected, Patch

_KEY = "_ds_gradfix_writes"
_FANS = "_calculate_fan_in_and_fan_out"
_WAY_OUT = (
    "Make the write inside `with deepspeed.zero.GatheredParameters(parameters, modifier_rank=0)`, which all ranks must "
    "enter. To go on as DeepSpeed does, set disable=partitioned-writes."
)


@dataclass
class _SinceStep:
    """What has happened since the last optimizer step. Parameters go by their ids."""

    has_run_forward: bool = False
    written: set[int] = field(default_factory=set)  # Only writes that came once an engine existed count.
    before_assignment: dict[int, Tensor] = field(default_factory=dict)  # These copies of partitions are on the host.
    written_through: dict[int, Tensor] = field(default_factory=dict)  # An evaluation had left these gathered.


class _Writes:
    """It exists once the process uses ZeRO-3.

    A step uses `.data`, views and arithmetic all the time, so those are watched only from a partitioning or a write to
    the next forward, and the usual ones also from a step. The initialisers, loads and overwrites are always watched.
    An evaluation does not end the watch after a write, since the script may undo that write next.
    """

    def __init__(self, call: Call) -> None:
        from ..utils import write_watch

        self._write_watch = write_watch  # The module imports torch, so it cannot be imported at the top.
        self._acted, self._lasting = call.counter(), call.while_on
        self._watch = write_watch.WriteWatch(self._is_ours, self._write, self._assign)
        self._window: ExitStack | None = None
        self._blocks: list[object] = []  # These are the GatheredParameters that are open.
        self.may_be_undone = False  # A write has taken effect in the open window.
        self.since_step = _SinceStep()
        self.stream, self.engines = SideStream(), weakref.WeakSet[_FirstForward]()
        self._watch.install(write_watch.OVERWRITES, self._lasting)
        self._lasting.callback(self._stop)
        self.is_on = True
        block = own_partition.gathering_block()
        self._around(block, "__enter__", self._enter_block)
        self._around(block, "__exit__", self._leave_block)
        self._around(torch.nn.Module, "_load_from_state_dict", self._load)
        self._around(torch.nn.Parameter, "__new__", self._new_parameter)

    def _stop(self) -> None:
        self.is_on = False  # A view or an engine may outlive the patch.
        self.close_window()

    def _around(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
        self._lasting.enter_context(overridden(owner, name, staticmethod(wrapper) if name == "__new__" else wrapper))

    def watch_initialisers(self) -> None:
        """transformers swaps them for others at times, so those that are away now are taken up by a later call."""
        for name, each in vars(torch.nn.init).items():
            is_own = inspect.isfunction(each) and each.__code__.co_filename == torch.nn.init.__file__
            if is_own and not each.__closure__ and (name == _FANS or (name[0] != "_" and name[-1] == "_")):
                self._lasting.enter_context(redirected(each, self._initialise))

    def open_window(self, after_step: bool = False) -> None:
        """Each step pays for its window, so that one is narrow, and has no writes to judge until it sees one."""
        self._window = self._window or ExitStack()
        accesses = self._write_watch.USUAL_ACCESS if after_step else self._write_watch.EVERY_ACCESS
        self._watch.install(accesses, self._window)
        for each in self.engines:
            each.expect(has_writes=not after_step)

    def note_step(self) -> None:
        self.since_step = _SinceStep()
        self.open_window(after_step=True)

    def close_window(self) -> None:
        window, self._window, self.may_be_undone = self._window, None, False
        if window is not None:
            window.close()

    def _enter_block(self, original: Callable[..., Any], block: object) -> object:
        result = original(block)
        self._blocks.append(block)
        return result

    def _leave_block(self, original: Callable[..., Any], block: object, *error: object) -> object:
        self._blocks = [each for each in self._blocks if each is not block]
        return original(block, *error)

    def _is_ours(self, param: object) -> bool:
        """Under a modifier rank, that rank may be alone. transformers also runs its initialisers over what it has
        loaded, in a block that gathers only the rest, even if that is nothing.
        """
        if not self.is_on:
            return False
        if self.since_step.has_run_forward and not self._blocks and own_partition.is_left_gathered(param):
            return True
        if not is_placeholder(param) or any(map(own_partition.has_modifier_rank, self._blocks)):
            return False
        return not (getattr(param, "_is_hf_initialized", False) and own_partition.gathers_nothing(self._blocks))

    def _new_parameter(self, original: Callable[..., Any], kind: type, data: Any = None, *args: Any, **kw: Any) -> Any:
        return original(kind, self._write_watch.plain(data), *args, **kw)

    def _wrote(self, param: Tensor, is_done: bool) -> bool:
        if is_done:
            self._acted()
        if is_done and self.engines:
            self.may_be_undone = True
            self.since_step.written.add(id(param))
            if not is_placeholder(param):
                self.since_step.written_through[id(param)] = param
        self.open_window()
        return is_done

    def _write(self, view: Any, name: str, *operation: Any) -> bool:
        if not is_placeholder(view.param):
            return self._wrote(view.param, writer.write_through(view, *operation))
        # A placeholder has one dimension, so a script that tells biases from matrices takes the wrong branch.
        if self._watch.was_just_measured(view.param) and name != "copy_" and len(partition_of(view.param).shape) > 1:
            writer.record(view.param, None, writer.BY_SHAPE)
            return self._wrote(view.param, False)
        was_written = id(view.param) in self.since_step.written
        return self._wrote(view.param, writer.write(self.stream, view, was_written, name, *operation))

    def _assign(self, param: Tensor, value: Tensor) -> None:
        """On stock, assigning a weight and then the placeholder again leaves the partition as it was."""
        if not torch.is_tensor(value) or value.is_meta:
            return
        part, key = partition_of(param), id(param)
        if value.shape == part.shape:
            if self.engines and part.values is not None and key not in self.since_step.before_assignment:
                self.since_step.before_assignment[key] = part.values.to("cpu", copy=True)
            self._wrote(param, writer.take_whole(param, value))
        elif key in self.since_step.written and not value.numel():
            before = self.since_step.before_assignment.pop(key, None)
            writer.record(param, before, writer.UNKNOWN if before is None else "", sets_all=True)
            self._wrote(param, False)
            self.since_step.written.discard(key)

    def _initialise(self, original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> object:
        view = self._write_watch.view_of(tensor, self._is_ours)
        if view is not None and original.__name__ == _FANS:
            return original(view.taken_of(torch.empty(partition_of(view.param).shape, device="meta")))
        if view is not None and self._write(view, original.__name__, original, args, kwargs):
            return tensor
        return original(tensor, *args, **kwargs)

    def _load(self, original: Callable[..., Any], module: Module, *args: Any, **kwargs: Any) -> object:
        params = {name: each for name, each in module._parameters.items() if each is not None and is_partitioned(each)}
        if not params:
            return original(module, *args, **kwargs)

        def take_own_parts(state: dict[str, Any], prefix: str, *others: Any) -> None:
            """It runs after the module's own hooks, which may rename keys. torch then copies a parameter to itself."""
            for name, param in params.items():
                if self._load_one(key := prefix + name, param, state.get(key), errors=others[-1]):
                    undo.callback(state.__setitem__, key, state[key])
                    state[key] = param

        with ExitStack() as undo:
            undo.enter_context(module._register_load_state_dict_pre_hook(take_own_parts))
            return original(module, *args, **kwargs)

    def _load_one(self, key: str, param: Tensor, value: object, errors: list[str]) -> bool:
        """Returns False where torch's own load is to run, as for the empty tensors of DeepSpeed's checkpoints."""
        if not isinstance(value, torch.Tensor) or not value.numel() or value.is_meta:
            return False
        part = partition_of(param)
        if not (is_placeholder(param) and self._is_ours(param)):
            if value.shape == param.shape == part.shape and part.values is not None and not self._blocks:
                part.values.copy_(part.cut_from(value))  # ZeRO-3 may drop a persistent copy at any time.
                if self._is_ours(param):
                    self._wrote(param, True)
            return False
        if value.shape != part.shape:
            errors.append(f"size mismatch for {key}: the checkpoint has {value.shape}, and the model {part.shape}.")
        elif not self._wrote(param, writer.take_whole(param, value)):
            errors.append(f"{key} cannot be loaded, because {writer.OUT_OF_REACH}. {_WAY_OUT}")
        return True


class _FirstForward:
    """Judges the writes to one engine's model. That waits for a forward, since a load may yet replace them."""

    def __init__(self, writes: _Writes, offload: object, model: Module) -> None:
        from torch._dynamo import disable

        self.writes, self._offload, self._model = writes, offload, model
        run = disable(self._run)  # Older releases let the compiler into their hooks.
        self._hook, self._is_expected = InstanceWrapper(offload, BEFORE_FORWARD, run), False
        self._has_company: Callable[[], bool] | None = None
        self._changed: list[str] = []
        self._has_writes = False
        self.step = 1  # It is the same on every rank, which a count of forwards or of writes need not be.

    def expect(self, has_writes: bool) -> None:
        self._has_writes |= has_writes
        if not self._is_expected:
            self._is_expected = True
            self._hook.take_off()
            self._hook.put_on()

    def _judge(self) -> None:
        has_writes, self._has_writes, self._is_expected = self._has_writes, False, False
        self.writes.since_step.has_run_forward = True
        if not (has_writes and self.writes.is_on and (notes := writer.take_notes(self._model))):
            return
        for name, (param, note) in notes.items():
            if note.failure:
                raise GradfixError(f"A write to {name} is lost under ZeRO-3, because {note.failure}. {_WAY_OUT}")
            if own_partition.is_released(param) and param.shape == partition_of(param).shape:
                writer.take_whole(param, param)  # The script has assigned to .data, and may have edited that since.
        self._changed = [name for name, (_, note) in notes.items() if note.has_changed]
        self._has_company = writer.announce(notes, self.step)

    def _run(self, module: Module) -> object:
        written_through = self.writes.since_step.written_through
        if module is self._model:
            writer.follow_copies(written_through.values())
        stays_open = self.writes.may_be_undone and not (torch.is_grad_enabled() and self._model.training)
        if not stays_open:
            self.writes.close_window()
        if self._is_expected:
            self._judge()
        gathers = own_partition.awaits_gather(module)
        result = getattr(type(self._offload), BEFORE_FORWARD)(self._offload, module)
        if self._has_company is not None and gathers:
            accelerator().synchronize()  # Once a gather has ended, every rank has announced its writes.
            has_company, self._has_company = self._has_company, None
            if self._changed and not has_company():
                raise GradfixError(
                    f"This rank has written to {grouped(self._changed, most=3)}, and not all ranks have made the same "
                    f"writes. Under ZeRO-3, each rank can only write its own part of a parameter. {_WAY_OUT}"
                )
        if self._has_company is None and not (stays_open or self._is_expected or written_through):
            self._hook.take_off()
        return result


class _State:
    writes: _Writes | None = None


def _writes(call: Call) -> _Writes:
    state = call.memory(_State)
    if state.writes is None or not state.writes.is_on:
        state.writes = _Writes(call)
    return state.writes


def watch_initialisers(init: Call, context: object) -> None:
    init.proceed()
    if own_partition.is_enabled(context):
        _writes(init).watch_initialisers()


def watch_parameter(partition: OfParameter, context: object) -> None:
    partition.proceed()
    writes = _writes(partition)
    writes.stream.follow(partition.param.device)  # Two models that are built from one seed come out alike.
    writes.open_window()


def judge_at_forward(build: OfModel, offload: object) -> None:
    build.proceed()
    writes = _writes(build)
    writes.engines.add(vars(offload).setdefault(_KEY, _FirstForward(writes, offload, build.model)))
    writes.watch_initialisers()
    writes.open_window()


def watch_after_step(step: Call, adapter: Zero3Adapter) -> object:
    result, first_forward = step.proceed(), vars(adapter.parameter_offload).get(_KEY)
    # Under DeepCompile, no forward would end the watch.
    if first_forward and first_forward.writes.is_on and not adapter.engine.compiles_reduction:
        first_forward.step += 1
        first_forward.writes.note_step()
    return result


def forget_writes(load: Call, engine: object) -> object:
    writer.take_notes(own_partition.model_of(engine))
    return load.proceed()


def stop_watching(compiling: Call, engine: object) -> object:
    """DeepCompile takes ZeRO-3's hooks off the modules, so no forward would end the watch."""
    if (writes := compiling.memory(_State).writes) is not None:
        writes.close_window()
    return compiling.proceed()


_AFTER_STEP = [points.MODEL_STEP.on(watch_after_step, only=Zero3Adapter)]

PATCH = Patch(
    name="partitioned-writes",
    summary="Initialising or loading a partitioned parameter has no effect, or fails on the shape [0].",
    affects=(Affected(EVERY_RELEASE, "ZeRO-3", lambda run: run.family is Family.ZERO3, _AFTER_STEP),),
    precondition="the script or a library writes to a parameter that is not gathered, as a parent does under zero.Init",
    process_hooks=(
        process.ZERO_INIT.on(watch_initialisers),
        process.FIRST_PARTITION.on(watch_parameter),
        process.HOOK_MODULES.on(judge_at_forward),
        process.LOAD_MODULE.on(forget_writes),
        process.COMPILE.on(stop_watching),
    ),
)
