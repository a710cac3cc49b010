"""Gives a run under Trainer or accelerate without DeepSpeed the same journal, for a diff against one with it."""

from __future__ import annotations

import functools
import json
import weakref
from pathlib import Path
from typing import Any

from .. import messages
from ..journal.plain import PlainKeeper
from .driving import trainer_of
from .integration import Function, Host, Integration

_COUNT_FILE = "ds_gradfix_steps.json"  # accelerate keeps no count of a loop's steps
_PRECISIONS = {"torch.float16": "fp16", "torch.bfloat16": "bf16"}


class _Kept:
    """The models of one Accelerator."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = weakref.ref(accelerator)
        self.keepers: weakref.WeakKeyDictionary[Any, PlainKeeper] = weakref.WeakKeyDictionary()
        self.model_of: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by optimizer: a weak one
        self.loaded_steps: list[int] = []
        accelerator.register_save_state_pre_hook(self._save_counts)
        accelerator.register_load_state_pre_hook(self._load_counts)

    def model_with(self, param: Any) -> Any:
        return next((model for model in self.keepers if any(param is each for each in model.parameters())), None)

    def model_stepped_by(self, optimizer: Any) -> Any:
        if optimizer not in self.model_of:
            model = self.model_with(next((each for group in optimizer.param_groups for each in group["params"]), None))
            is_first = model is not None and all(each() is not model for each in self.model_of.values())
            self.model_of[optimizer] = weakref.ref(model) if is_first else type(None)
        return self.model_of[optimizer]()

    def _save_counts(self, models: Any, weights: Any, folder: str) -> None:
        try:
            if messages.is_first_rank():
                counts = {"version": 1, "steps": [keeper.steps_taken for keeper in self.keepers.values()]}
                Path(folder, _COUNT_FILE).write_text(json.dumps(counts), encoding="utf-8")
        except OSError as error:
            messages.warn(f"Could not write {_COUNT_FILE} ({error.strerror}). The checkpoint does not need it.")

    def _load_counts(self, models: Any, folder: str) -> None:
        try:
            self.loaded_steps = list(map(int, json.loads(Path(folder, _COUNT_FILE).read_bytes())["steps"]))
        except (OSError, ValueError, LookupError, TypeError):
            messages.warn(
                f"{folder} has no readable {_COUNT_FILE}, so the journal goes on with its own count of steps."
            )


def integrate(module: Any, host: Host) -> None:
    kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()  # by Accelerator

    def watch_model(original: Function) -> Function:
        @functools.wraps(original)
        def prepare_model(accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            kind = str(getattr(accelerator.distributed_type, "value", ""))
            if not (host.on and host.settings().journal) or kind == "DEEPSPEED" or kwargs.get("evaluation_mode"):
                pass
            elif kind != "NO" and not kind.startswith("MULTI_"):
                messages.warn(f"There is no journal under {kind}. It takes DeepSpeed, DDP or a single process.")
            else:
                if accelerator not in kept:
                    kept[accelerator] = _Kept(accelerator)
                if model not in kept[accelerator].keepers:
                    kept[accelerator].keepers[model] = PlainKeeper(model, host.settings())
            return original(accelerator, model, *args, **kwargs)

        return prepare_model

    def note_clipping(original: Function) -> Function:
        @functools.wraps(original)
        def clip_grad_norm_(accelerator: Any, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
            if not (host.on and accelerator in kept):
                return original(accelerator, parameters, max_norm, *args, **kwargs)
            params = [parameters] if hasattr(parameters, "grad") else list(parameters)
            norm = original(accelerator, params, max_norm, *args, **kwargs)
            model = kept[accelerator].model_with(params[0]) if params else None
            if model is not None and norm is not None and accelerator.sync_gradients:
                kept[accelerator].keepers[model].note_clipping(norm, max_norm)
            return norm

        return clip_grad_norm_

    def record_step(original: Function) -> Function:
        @functools.wraps(original)
        def step(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            optimizer, owners = wrapper.optimizer, list(kept.values()) if host.on else []
            found = ((each, each.model_stepped_by(optimizer)) for each in owners if _holds(each.accelerator(), wrapper))
            owner, model = next(found, (None, None))
            if owner is None or model is None or not wrapper.gradient_state.sync_gradients:
                return original(wrapper, *args, **kwargs)
            accelerator, keeper = owner.accelerator(), owner.keepers[model]
            _bring_up_to_date(keeper, owner, model, optimizer)
            with keeper.around_step(model, optimizer, functools.partial(_sum_over_ranks, accelerator)):
                return original(wrapper, *args, **kwargs)

        return step

    host.wrap(module, "Accelerator.prepare_model", watch_model)
    host.wrap(module, "Accelerator.clip_grad_norm_", note_clipping)
    host.wrap("accelerate.optimizer", "AcceleratedOptimizer.step", record_step)


def _holds(accelerator: Any, wrapper: Any) -> bool:
    is_prepared = any(wrapper is each for each in getattr(accelerator, "_optimizers", ()))
    return is_prepared and hasattr(wrapper.optimizer, "_optimizer_step_pre_hooks")


def _sum_over_ranks(accelerator: Any, table: Any) -> Any:
    return accelerator.reduce(table.float().to(accelerator.device), "sum").cpu()


def _bring_up_to_date(keeper: PlainKeeper, owner: _Kept, model: Any, optimizer: Any) -> None:
    accelerator: Any = owner.accelerator()
    trainer = trainer_of(accelerator)
    weights = _PRECISIONS.get(str(next(model.parameters()).dtype), "fp32")
    precision = accelerator.mixed_precision if accelerator.mixed_precision in _PRECISIONS.values() else weights
    steps = (trainer.args if trainer else accelerator).gradient_accumulation_steps
    keeper.start(model, optimizer, precision, accelerator.num_processes, steps)
    place = list(owner.keepers).index(model)
    if trainer is not None:
        keeper.go_on_from(trainer.state.global_step)
    elif place < len(owner.loaded_steps) and owner.loaded_steps[place] >= 0:
        keeper.go_on_from(owner.loaded_steps[place])
        owner.loaded_steps[place] = -1


JOURNAL = Integration(
    name="plain-journal",
    summary="With journal set, writes it for Trainer and accelerate runs without DeepSpeed too.",
    module="accelerate.accelerator",
    install=integrate,
)
