"""A DeepSpeed engine, in the plugin's own words."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .. import messages
from ..run_info import Feature, Run
from ..utils.introspection import has_own, learning_rate_of
from ..utils.shadow import shadowed

if TYPE_CHECKING:
    from torch import Tensor

_MODEL_STEP = "_take_model_step"
_numbers = itertools.count(1)
_training: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclass
class _Seen:
    """What cannot be read from the engine later."""

    features: set[Feature] = field(default_factory=set)
    initial_lrs: tuple[float, ...] | None = None
    experts_on_another_stage: bool = False
    launch_clipping: float = 0.0
    assigned_optimizer: Callable[[], Any] = field(default_factory=lambda: lambda: None)
    warning_listeners: list[Callable[[str], object]] = field(default_factory=list)


_seen_of: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()


class Engine:
    """It may be made before the engine's __init__ has finished, so it reads nothing until it is asked."""

    def __init__(self, raw: Any) -> None:
        # The model's gradient hooks keep the optimizer alive, and it must not keep the engine alive in turn.
        self._raw = weakref.ref(raw)

    @property
    def raw(self) -> Any:
        """DeepSpeed's object, for compat/ alone."""
        return self._raw()

    @property
    def exists(self) -> bool:
        return self.raw is not None

    @cached_property
    def _seen(self) -> _Seen:
        return _seen_of.setdefault(self.raw, _Seen())

    @property
    def features(self) -> set[Feature]:
        """Those seen so far. One that is added takes effect at the next forward, backward or step."""
        return self._seen.features

    def still_fits(self, run: Run) -> bool:
        """Looks at the facts that a script can change while it trains. It is asked three times a step."""
        raw = self.raw
        return (
            raw.gradient_accumulation_steps() == run.accumulation_steps
            and (raw.gradient_clipping() > 0) == run.clipping
            and len(self._seen.features) == len(run.features or ())  # they only grow
        )

    def initial_lrs(self) -> tuple[float, ...]:
        """Of the optimizer's groups, as they were when this was first called."""
        seen = self._seen
        if seen.initial_lrs is None:
            groups = getattr(self.user_optimizer, "param_groups", ())
            seen.initial_lrs = tuple(map(learning_rate_of, groups))
        return seen.initial_lrs

    def others(self) -> list[Engine]:
        """The other engines of this process that train with the plugin on."""
        return [Engine(raw) for raw in list(_training) if raw is not self.raw]

    def count_as_training(self) -> None:
        _training[self.raw] = next(_numbers)

    def signed(self, message: str) -> str:
        """Says whose it is, where several engines train."""
        if len(_training) < 2 or self.raw not in _training:
            return message
        return f"{message} [engine {_training[self.raw]}, {type(self.model).__name__}]"

    def warn(self, message: str) -> None:
        for listener in self.warning_listeners:
            listener(message)
        messages.warn(self.signed(message))

    @property
    def warning_listeners(self) -> list[Callable[[str], object]]:
        return self._seen.warning_listeners

    @property
    def config(self) -> dict[str, Any]:
        return self.raw._config._param_dict

    def resolved_config(self) -> dict[str, Any]:
        """With the values that DeepSpeed derives, or takes from its defaults."""
        raw = self.raw
        return {
            **self.config,
            "train_batch_size": raw.train_batch_size(),
            "train_micro_batch_size_per_gpu": raw.train_micro_batch_size_per_gpu(),
            "gradient_accumulation_steps": self.accumulation_steps,
            "gradient_clipping": self.configured_clip_limit,
        }

    def section(self, name: str) -> dict[str, Any]:
        """Of the config; empty if it has none."""
        return self.config.get(name) or {}

    @property
    def model(self) -> Any:
        return self.raw.module

    @property
    def user_optimizer(self) -> Any:
        """None for an engine that only runs forward, such as a reference model under ZeRO-3."""
        assigned = self._seen.assigned_optimizer()
        return vars(self.raw).get("basic_optimizer") if assigned is None else assigned

    @property
    def optimizer(self) -> Any:
        """What the engine steps: the user's, DeepSpeed's wrapper around that, or whatever a script has assigned."""
        return vars(self.raw).get("optimizer")

    def note_assigned_optimizer(self, optimizer: Any) -> None:
        """The user's own, which DeepSpeed knows nothing of. None once DeepSpeed configures one again."""
        self._seen.assigned_optimizer = weakref.ref(optimizer) if optimizer is not None else lambda: None
        self._seen.initial_lrs = None

    @property
    def steps_taken(self) -> int:
        return int(self.raw.global_steps)

    @property
    def steps_skipped(self) -> int:
        return int(self.raw.skipped_steps)

    @property
    def spans_nodes(self) -> bool:
        """As ZeRO++ sees it: it has made groups for the exchanges within a node and between nodes."""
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
        """DeepSpeed's MoE layers, on any pipeline stage."""
        return bool(self.raw.has_moe_layers) or self._seen.experts_on_another_stage

    def learn_of_other_stages(self, has_experts: bool, features: Iterable[Feature]) -> None:
        self._seen.experts_on_another_stage |= has_experts
        self.features.update(features)

    @property
    def routers(self) -> list[Any]:
        return list(self.raw.gate_modules) if self.raw.has_moe_layers else []

    @property
    def configured_clip_limit(self) -> float:
        return float(self.raw.gradient_clipping())

    @property
    def launch_clipping(self) -> float:
        """The configured limit as the engine was built. A script may write to the config in mid-run."""
        return self._seen.launch_clipping

    def note_launch_config(self) -> None:
        self._seen.launch_clipping = self.configured_clip_limit

    @property
    def config_sets_clipping(self) -> bool:
        return "gradient_clipping" in self.config

    @property
    def accumulation_steps(self) -> int:
        return int(self.raw.gradient_accumulation_steps())

    def set_accumulation_steps(self, steps: int) -> None:
        raw = self.raw
        raw.set_train_batch_size(raw.train_batch_size() // self.accumulation_steps * steps)
        if "gradient_accumulation_steps" in vars(raw.optimizer):  # ZeRO keeps a copy
            raw.optimizer.gradient_accumulation_steps = steps

    def permit_no_sync(self) -> None:
        """ZeRO-2 and 3 refuse it. They reduce each micro-batch anyway, so it has nothing to hold back."""
        if self.raw.zero_optimization_partition_gradients():
            self.raw.no_sync = nullcontext

    def align_count(self, boundary: bool) -> bool:
        """Moves the count on until the coming micro-batch is a boundary, or is none. Returns whether it had to.

        A boundary that the script sets still overrules the count.
        """
        raw, steps = self.raw, self.accumulation_steps
        if steps == 1 or raw._is_gradient_accumulation_boundary is not None or self.at_boundary == boundary:
            return False
        raw.micro_steps += -(raw.micro_steps + 1) % steps if boundary else 1
        return True

    @property
    def at_boundary(self) -> bool:
        return bool(self.raw.is_gradient_accumulation_boundary())

    @property
    def scheduler(self) -> Any:
        return self.raw.lr_scheduler

    @property
    def may_accumulate(self) -> bool:
        """The same on every rank, which a count of this step's backwards need not be."""
        return self.accumulation_steps > 1 or self.raw._is_gradient_accumulation_boundary is not None

    @property
    def division_override(self) -> bool | None:
        """A script's standing wish on dividing the loss by the accumulation steps, which overrules each call's."""
        return self.raw.scale_wrt_gas

    @property
    def has_old_backward(self) -> bool:
        """That of the releases up to 0.18.2. It converts the loss to fp32, divides it, and leaves the rest to ZeRO."""
        return not hasattr(type(self.raw), "_backward_prologue_per_tensor")

    def without_division_override(self) -> AbstractContextManager[None]:
        return shadowed(self.raw, scale_wrt_gas=None)

    @property
    def reduces_gradients(self) -> bool:
        """Before the step. The 1-bit optimizers turn that off, and so can a script."""
        return bool(vars(self.raw).get("pipeline_enable_backward_allreduce", self.raw.enable_backward_allreduce))

    @property
    def reduces_this_backward(self) -> bool:
        """A pipeline reduces apart from its backwards."""
        return bool(self.raw.enable_backward_allreduce and not vars(self.raw).get("inside_no_sync_ctxt"))

    @property
    def steps_past_us(self) -> bool:
        """Whether a step has been taken by a version of the script's. Ask only while none has been recorded."""
        return (
            self.steps_taken > 0 and self.raw.micro_steps >= self.accumulation_steps and has_own(self.raw, _MODEL_STEP)
        )

    @property
    def quantizes_after_step(self) -> bool:
        """As DeepSpeed's mixture of quantisation does with the model's weights."""
        return vars(self.raw).get("quantizer") is not None

    @property
    def compiles_reduction(self) -> bool:
        """DeepCompile reduces gradients in its own kernels, past the methods that we wrap."""
        return hasattr(type(self.raw), "is_deepcompile_enabled") and bool(self.raw.is_deepcompile_enabled())

    @property
    def reported_norm(self) -> Tensor | float | None:
        """What get_global_grad_norm() returns."""
        return self.raw._global_grad_norm

    @reported_norm.setter
    def reported_norm(self, norm: Tensor | float | None) -> None:
        self.raw._global_grad_norm = norm

    @property
    def has_monitors(self) -> bool:
        raw = self.raw
        return raw.monitor.enabled and raw.global_rank == 0

    def write_to_monitors(self, values: Mapping[str, float]) -> None:
        raw = self.raw
        if self.has_monitors:
            raw.monitor.write_events(
                [(f"Train/Samples/{key}", value, raw.global_samples) for key, value in values.items()]
            )
