"""A typed view of a DeepSpeed engine."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .. import messages
from ..errors import GradfixError
from ..run_info import Feature, Run
from ..settings import Settings
from ..utils.introspection import learning_rate_of, script_overrides
from ..utils.shadow import shadowed
from ..utils.types import Dtype, Module, Optimizer, Tensor

_numbers = itertools.count(1)
_training_engines: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def training_engines() -> list[Any]:
    """Lists the engines of this process that train with the plugin on."""
    return list(_training_engines)


def any_engine_trains() -> bool:
    return bool(_training_engines)


@dataclass
class _Notes:
    """Holds what we know of an engine and cannot read from it later. All views of that engine share it."""

    features: set[Feature] = field(default_factory=set)
    initial_lrs: tuple[float, ...] | None = None
    experts_on_another_stage: bool = False
    launch_clipping: float = 0.0
    assigned_optimizer: weakref.ref[Optimizer] | None = None
    warning_listeners: list[Callable[[str], object]] = field(default_factory=list)
    stop_message: str = ""


_notes_of: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()


class Engine:
    """Gives the rest of the plugin access to an engine, under names that are the same for every release.

    It may be made before the engine's __init__ has finished, so it reads nothing until it is asked.
    """

    def __init__(self, raw: Any) -> None:
        # The model's gradient hooks keep the optimizer alive, and it must not keep the engine alive in turn.
        self._raw = weakref.ref(raw)

    @property
    def raw(self) -> Any:
        """Returns DeepSpeed's own object. Only compat/ may use it."""
        return self._raw()

    @property
    def exists(self) -> bool:
        return self._raw() is not None

    @cached_property
    def _notes(self) -> _Notes:
        return _notes_of.setdefault(self.raw, _Notes())

    @property
    def features(self) -> set[Feature]:
        """Returns the features seen so far. One that is added takes effect at the next forward, backward or step."""
        return self._notes.features

    def still_fits(self, run: Run) -> bool:
        """Compares the facts that a script can change while it trains. This runs three times in every step."""
        raw = self.raw
        return (
            raw.gradient_accumulation_steps() == run.accumulation_steps
            and self.clips == run.clipping
            and len(self._notes.features) == len(run.features or ())  # Features are only ever added.
        )

    def initial_lrs(self) -> tuple[float, ...]:
        """Returns the learning rates of the optimizer's groups, as they were when this was first called."""
        if self._notes.initial_lrs is None:
            self._notes.initial_lrs = tuple(map(learning_rate_of, getattr(self.user_optimizer, "param_groups", ())))
        return self._notes.initial_lrs

    def others(self) -> list[Engine]:
        """Lists the other engines of this process that train with the plugin on."""
        return [Engine(raw) for raw in training_engines() if raw is not self.raw]

    def count_as_training(self) -> None:
        _training_engines[self.raw] = next(_numbers)

    def signed(self, message: str) -> str:
        """Adds which engine the message is about, if several are training."""
        if len(_training_engines) < 2 or self.raw not in _training_engines:
            return message
        return f"{message} [engine {_training_engines[self.raw]}, {type(self.model).__name__}]"

    def warn(self, message: str) -> None:
        for listener in self.warning_listeners:
            listener(message)
        messages.warn(self.signed(message))

    def stop(self, name: str, cause: str, settings: Settings) -> bool:
        """Bars the engine from stepping, unless the settings say otherwise. Returns whether it did.

        `cause` also tells the user what to change. The error comes from raise_if_stopped(), or from the next step.
        """
        if name in settings.disable or settings.observe:
            return False
        self._notes.stop_message = self.signed(settings.word_stop(name, cause))
        return True

    def stop_or_warn(self, name: str, cause: str, settings: Settings) -> None:
        if not self.stop(name, cause, settings):
            self.warn(settings.word_stop(name, cause))

    def raise_if_stopped(self) -> None:
        if self._notes.stop_message:
            raise GradfixError(self._notes.stop_message)

    @property
    def warning_listeners(self) -> list[Callable[[str], object]]:
        return self._notes.warning_listeners

    @property
    def config(self) -> dict[str, Any]:
        return self.raw._config._param_dict

    def resolved_config(self) -> dict[str, Any]:
        """Returns the config with the values that DeepSpeed derives, or takes from its defaults."""
        raw = self.raw
        return {
            **self.config,
            "train_batch_size": raw.train_batch_size(),
            "train_micro_batch_size_per_gpu": raw.train_micro_batch_size_per_gpu(),
            "gradient_accumulation_steps": self.accumulation_steps,
            "gradient_clipping": self.configured_clip_limit,
        }

    def section(self, name: str) -> dict[str, Any]:
        """Returns that section of the config, or an empty one."""
        return self.config.get(name) or {}

    @property
    def model(self) -> Module:
        return self.raw.module

    @property
    def weight_dtype(self) -> Dtype:
        return self.raw.get_data_types()[0]

    @property
    def user_optimizer(self) -> Optimizer | Any:
        """This is None for an engine that only runs forward, such as a reference model. It has no adapter."""
        reference = self._notes.assigned_optimizer
        assigned = None if reference is None else reference()
        return vars(self.raw).get("basic_optimizer") if assigned is None else assigned

    @property
    def optimizer(self) -> Any:
        """The engine steps this. It is the user's optimizer, DeepSpeed's wrapper, or what a script has assigned."""
        return vars(self.raw).get("optimizer")

    def note_assigned_optimizer(self, optimizer: Optimizer | None) -> None:
        """Remembers an optimizer that the script has assigned. Pass None once DeepSpeed configures one again."""
        self._notes.assigned_optimizer = None if optimizer is None else weakref.ref(optimizer)
        self._notes.initial_lrs = None

    @property
    def steps_taken(self) -> int:
        return int(self.raw.global_steps)

    @property
    def steps_skipped(self) -> int:
        return int(self.raw.skipped_steps)

    @property
    def steps_applied(self) -> int:
        return self.steps_taken - self.steps_skipped

    @property
    def spans_nodes(self) -> bool:
        """Says whether ZeRO++ has made groups for the exchanges both within a node and between nodes."""
        kinds = [name.partition("_")[0] for name in vars(self.raw).get("local_all_to_all_group") or ()]
        return min(kinds.count("local"), kinds.count("global")) > 1

    @property
    def is_pipeline(self) -> bool:
        return bool(self.raw.pipeline_parallelism)

    @property
    def pipeline_stage(self) -> int:
        return int(self.raw.stage_id)

    @property
    def has_experts(self) -> bool:
        """Says whether any pipeline stage has one of DeepSpeed's MoE layers."""
        return bool(self.raw.has_moe_layers) or self._notes.experts_on_another_stage

    def learn_of_other_stages(self, has_experts: bool, features: Iterable[Feature]) -> None:
        self._notes.experts_on_another_stage |= has_experts
        self.features.update(features)

    @property
    def routers(self) -> list[Any]:
        return list(self.raw.gate_modules) if self.raw.has_moe_layers else []

    @property
    def configured_clip_limit(self) -> float:
        return float(self.raw.gradient_clipping())

    @property
    def clips(self) -> bool:
        return self.raw.gradient_clipping() > 0 or Feature.OWN_CLIP_LIMIT in self.features

    @property
    def launch_clipping(self) -> float:
        """Returns the configured limit from when the engine was built. A script may change the config later."""
        return self._notes.launch_clipping

    def note_launch_config(self) -> None:
        self._notes.launch_clipping = self.configured_clip_limit

    @property
    def config_sets_clipping(self) -> bool:
        return "gradient_clipping" in self.config

    @property
    def accumulation_steps(self) -> int:
        return int(self.raw.gradient_accumulation_steps())

    def set_accumulation_steps(self, steps: int) -> None:
        raw = self.raw
        raw.set_train_batch_size(raw.train_batch_size() // self.accumulation_steps * steps)
        if "gradient_accumulation_steps" in vars(raw.optimizer):  # ZeRO keeps a copy.
            raw.optimizer.gradient_accumulation_steps = steps

    def align_count(self, boundary: bool) -> bool:
        """Advances the count of micro-batches until at_boundary equals `boundary`. Returns whether it had to.

        A boundary that the script sets still overrules the count.
        """
        raw, steps = self.raw, self.accumulation_steps
        if steps == 1 or self.is_told_boundaries or self.at_boundary == boundary:
            return False
        raw.micro_steps += -(raw.micro_steps + 1) % steps if boundary else 1
        return True

    @property
    def at_boundary(self) -> bool:
        """Says whether the coming or current micro-batch is the last of its step."""
        return bool(self.raw.is_gradient_accumulation_boundary())

    @property
    def is_unmanaged(self) -> bool:
        """With managed_gradient_accumulation off, each step() is a boundary, and no backward is known to be one."""
        return hasattr(type(self.raw), "managed_gradient_accumulation") and not self.raw.managed_gradient_accumulation()

    @property
    def step_would_update(self) -> bool:
        return self.at_boundary or self.is_unmanaged

    @property
    def is_told_boundaries(self) -> bool:
        return self.raw._is_gradient_accumulation_boundary is not None or self.is_unmanaged

    @property
    def accumulates_by_script(self) -> bool:
        """The script may then run micro-batches that step() does not count."""
        return self.is_unmanaged or (self.accumulation_steps > 1 and self.is_told_boundaries)

    @property
    def micro_batches_counted(self) -> int:
        return int(self.raw.micro_steps)

    def deaf_to_boundaries(self) -> AbstractContextManager[None]:
        return shadowed(self.raw, set_gradient_accumulation_boundary=lambda is_boundary: None)

    def step_handed_to(self, take: Callable[[Callable[[], object]], object]) -> AbstractContextManager[None]:
        """Within the block, step() only passes on a function that takes the step."""
        return shadowed(self.raw, step=lambda: take(lambda: self.raw.step()))

    @property
    def is_in_backward(self) -> bool:
        """From 0.18.3, the engine tells its own backward() from a bare one in this way."""
        return bool(vars(self.raw).get("_running_engine_backward"))

    @property
    def scheduler(self) -> Any:
        return self.raw.lr_scheduler

    @property
    def division_override(self) -> bool | None:
        """A script may set this to say whether to divide the loss by the accumulation steps. It overrules each call."""
        return self.raw.scale_wrt_gas

    @property
    def has_old_backward(self) -> bool:
        """Up to 0.18.2, backward() converts the loss to fp32, divides it, and leaves the rest to ZeRO."""
        return not hasattr(type(self.raw), "_backward_prologue_per_tensor")

    def permit_bare_backward(self) -> bool:
        """Lets a backward that backward() has not begun pass the engine's check. Returns whether it was refused."""
        was_refused, self.raw._support_torch_style_backward = not self.raw._support_torch_style_backward, True
        return was_refused

    def without_division_override(self) -> AbstractContextManager[None]:
        return shadowed(self.raw, scale_wrt_gas=None)

    @property
    def reduces_gradients(self) -> bool:
        """Says whether gradients are reduced before the step. The 1-bit optimizers or a script can turn that off."""
        return bool(vars(self.raw).get("pipeline_enable_backward_allreduce", self.raw.enable_backward_allreduce))

    @property
    def reduces_this_backward(self) -> bool:
        """This is False inside no_sync(), and in a pipeline, which reduces separately from its backwards."""
        return bool(self.raw.enable_backward_allreduce and not vars(self.raw).get("inside_no_sync_ctxt"))

    @property
    def step_bypasses_hooks(self) -> bool:
        """Says whether the script's own step has bypassed our hooks. Ask only while no step has been recorded."""
        has_stepped = self.steps_taken > 0 and self.raw.micro_steps >= self.accumulation_steps
        return has_stepped and script_overrides(self.raw, "_take_model_step")

    @property
    def quantizes_after_step(self) -> bool:
        """DeepSpeed's Mixture-of-Quantization quantizes the model's weights after each step."""
        return vars(self.raw).get("quantizer") is not None

    @property
    def gathers_by_all_reduce(self) -> bool:
        return bool(getattr(self.raw._config.zero_config, "use_all_reduce_for_fetch_params", False))

    @property
    def compiles_reduction(self) -> bool:
        """DeepCompile reduces gradients in its own kernels, past the methods that we wrap."""
        return self.is_enabled("is_deepcompile_enabled")

    def is_enabled(self, method: str) -> bool:
        """Asks a switch that some releases lack. The engine would look for an unknown name in the model."""
        return hasattr(type(self.raw), method) and bool(getattr(self.raw, method)())

    @property
    def reported_norm(self) -> Tensor | float | None:
        """get_global_grad_norm() returns this."""
        return self.raw._global_grad_norm

    @reported_norm.setter
    def reported_norm(self, norm: Tensor | float | None) -> None:
        self.raw._global_grad_norm = norm

    @property
    def has_monitors(self) -> bool:
        raw = self.raw
        return raw.monitor.enabled and raw.global_rank == 0

    def write_to_monitors(self, values: Mapping[str, float]) -> None:
        if self.has_monitors:
            events = [(f"Train/Samples/{key}", value, self.raw.global_samples) for key, value in values.items()]
            self.raw.monitor.write_events(events)
