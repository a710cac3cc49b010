"""Gives a run under Trainer or accelerate without DeepSpeed the same journal, for a diff against one with it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import messages
from ..callbacks.plain_recorder import Clipping, PlainRecorder
from ..journal.format import MAX_COUNT, Record
from ..journal.origin import Origin, read_origins, write_origins
from ..journal.writer import describe_run
from ..terminal import inert
from ..utils.side_files import read_beside, write_beside
from ..utils.types import Module, Optimizer, Tensor
from .integration import Function, Host, Integration
from .training_loop import trainer_of

_COUNT_FILE = "ds_gradfix_steps.json"  # accelerate keeps no count of a loop's steps.
_OWN_COUNT = "so the journal goes on with its own count of steps"
_PRECISIONS = {"torch.float16": "fp16", "torch.bfloat16": "bf16"}


class _Journals:
    """The recorders of one Accelerator's models. The files beside a checkpoint list them in the order of preparing."""

    def __init__(self) -> None:
        self.recorders: weakref.WeakKeyDictionary[Module, PlainRecorder] = weakref.WeakKeyDictionary()
        self._model_of: weakref.WeakKeyDictionary[Optimizer, Callable[[], Module | None]] = weakref.WeakKeyDictionary()
        # What a load has brought waits here, under the model's position, until that model's next step.
        self._loaded_steps: dict[int, int] = {}
        self._loaded_origins: dict[int, Origin | None] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """An Accelerator is pickled with its hooks."""
        return _Journals, ()

    def run_local(self, work: Callable[..., object], *args: Any) -> None:
        """Runs work for all models under the first recorder's failure guard."""
        if (recorder := next(iter(self.recorders.values()), None)) is not None:
            recorder.run_local(work, *args)

    def model_with(self, param: Tensor | None) -> Module | None:
        return next((model for model in self.recorders if any(param is each for each in model.parameters())), None)

    def knows(self, optimizer: Optimizer) -> bool:
        return optimizer in self._model_of

    def model_stepped_by(self, optimizer: Optimizer) -> Module | None:
        """Only a model's first optimizer is recorded."""
        if optimizer not in self._model_of:
            model = self.model_with(next((each for group in optimizer.param_groups for each in group["params"]), None))
            is_first = all(each() is not model for each in self._model_of.values())
            self._model_of[optimizer] = weakref.ref(model) if model is not None and is_first else lambda: None
        return self._model_of[optimizer]()

    def note_clipping(self, clipping: Clipping) -> None:
        if clipping.params and (model := self.model_with(clipping.params[0])) is not None:
            self.recorders[model].note_clipping(clipping)

    def before_save_state(self, models: Any, weights: Any, folder: str) -> None:
        self.run_local(self._save_counts, folder)
        self.run_local(self.save_origins, folder)

    def before_load_state(self, models: Any, folder: str) -> None:
        self.run_local(self._load_counts, folder)
        self.run_local(self.load_origins, folder)

    def _counts(self) -> list[int]:
        return [self._loaded_steps.get(place, each.steps_taken) for place, each in enumerate(self.recorders.values())]

    def _save_counts(self, folder: str) -> None:
        if messages.is_first_rank():
            write_beside(Path(folder, _COUNT_FILE), {"steps": self._counts()})

    def _load_counts(self, folder: str) -> None:
        if not (path := Path(folder, _COUNT_FILE)).exists():
            messages.warn(inert(f"{folder} has no {_COUNT_FILE}, {_OWN_COUNT}."))
        self._loaded_steps = dict(enumerate(read_beside(path, _checked_counts, _OWN_COUNT) or ()))

    def save_origins(self, folder: str) -> None:
        pairs = enumerate(zip(self.recorders.values(), self._counts()))
        origins = [
            self._loaded_origins.get(place) or recorder.writer.origin(steps) for place, (recorder, steps) in pairs
        ]
        write_origins(Path(folder), origins)

    def load_origins(self, folder: str) -> None:
        if messages.is_first_rank():
            self._loaded_origins = dict(enumerate(read_origins(Path(folder))))

    def before_step(self, accelerator: Any, model: Module, optimizer: Optimizer) -> None:
        """Starts the model's journal if that is due, and follows any load."""
        recorder, place, trainer = self.recorders[model], list(self.recorders).index(model), trainer_of(accelerator)
        loaded = self._loaded_steps.pop(place, recorder.steps_taken)
        steps_taken = loaded if trainer is None else trainer.state.global_step
        # A Trainer that counts from 0 again has begun another training.
        if not recorder.is_started or (trainer is not None and steps_taken == 0 < recorder.steps_taken):
            recorder.start(_describe(accelerator, trainer, model, optimizer), optimizer)
        recorder.go_on_from(steps_taken, self._loaded_origins.pop(place, None))


_journals: weakref.WeakKeyDictionary[Any, _Journals] = weakref.WeakKeyDictionary()  # The key is an Accelerator.


def _checked_counts(content: dict[str, Any]) -> list[int]:
    if not all(type(each) is int and 0 <= each < MAX_COUNT for each in content["steps"]):
        raise ValueError("its steps are no counts")
    return list(content["steps"])


def _describe(accelerator: Any, trainer: Any, model: Module, optimizer: Optimizer) -> Record:
    weights = _PRECISIONS.get(str(next(model.parameters()).dtype), "fp32")
    precision = accelerator.mixed_precision if accelerator.mixed_precision in _PRECISIONS.values() else weights
    steps = (trainer.args if trainer else accelerator).gradient_accumulation_steps
    return describe_run(model, optimizer, precision, accelerator.num_processes, steps)


def _find(wrapper: Any) -> tuple[Any, Module | None]:
    """Returns the Accelerator that has prepared this optimizer, and the model that it steps, or None twice."""
    if not hasattr(wrapper.optimizer, "_optimizer_step_pre_hooks"):  # The recorder needs such a hook.
        return None, None
    for accelerator, journals in list(_journals.items()):
        # Trainer clears the Accelerator's list before each training, and may not prepare its optimizer again.
        if journals.knows(wrapper.optimizer) or any(wrapper is each for each in accelerator._optimizers):
            return accelerator, journals.model_stepped_by(wrapper.optimizer)
    return None, None


def integrate_accelerator(module: Any, host: Host) -> None:
    def watch_model(original: Function, accelerator: Any, model: Module, *args: Any, **kwargs: Any) -> Any:
        kind = str(getattr(accelerator.distributed_type, "value", ""))
        if not host.settings().journal or kind == "DEEPSPEED" or kwargs.get("evaluation_mode"):
            return original(accelerator, model, *args, **kwargs)
        if kind != "NO" and not kind.startswith("MULTI_"):
            messages.warn(f"There is no journal under {kind}. It needs DeepSpeed, DDP or a single process.")
            return original(accelerator, model, *args, **kwargs)
        if accelerator not in _journals:
            _journals[accelerator] = _Journals()
            accelerator.register_save_state_pre_hook(_journals[accelerator].before_save_state)
            accelerator.register_load_state_pre_hook(_journals[accelerator].before_load_state)
        recorder = _journals[accelerator].recorders.setdefault(model, PlainRecorder(host.settings()))
        recorder.run_local(recorder.before_prepare, accelerator.num_processes)
        prepared = original(accelerator, model, *args, **kwargs)
        recorder.run_local(recorder.after_prepare, prepared)
        return prepared

    def note_clipping(
        original: Function, accelerator: Any, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (journals := _journals.get(accelerator)) is None:
            return original(accelerator, parameters, max_norm, *args, **kwargs)
        params = [parameters] if hasattr(parameters, "grad") else list(parameters)
        norm = original(accelerator, params, max_norm, *args, **kwargs)
        if accelerator.sync_gradients:
            is_2_norm = (args[0] if args else kwargs.get("norm_type", 2)) == 2
            journals.run_local(journals.note_clipping, Clipping(params, norm if is_2_norm else None, max_norm))
        return norm

    def note_loss(original: Function, accelerator: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        journals = _journals.get(accelerator)
        if journals is not None and len(journals.recorders) == 1:  # With several models, it may be any one's loss.
            for recorder in journals.recorders.values():
                recorder.run_local(recorder.note_loss, loss)
        return original(accelerator, loss, *args, **kwargs)

    def record_step(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator, model = _find(wrapper)
        if model is None or not wrapper.gradient_state.sync_gradients:
            return original(wrapper, *args, **kwargs)
        journals, optimizer = _journals[accelerator], wrapper.optimizer
        recorder, has_closure = journals.recorders[model], any(each is not None for each in (*args, *kwargs.values()))
        recorder.run_local(journals.before_step, accelerator, model, optimizer)
        look = functools.partial(recorder.before_update, model, optimizer, has_closure)
        with optimizer.register_step_pre_hook(lambda *_: recorder.run_local(look)):
            result = original(wrapper, *args, **kwargs)
        recorder.after_step(model, wrapper.step_was_skipped, accelerator.device)
        return result

    host.wrap(module, "Accelerator.prepare_model", watch_model)
    host.wrap(module, "Accelerator.backward", note_loss)
    host.wrap(module, "Accelerator.clip_grad_norm_", note_clipping)
    host.wrap("accelerate.optimizer", "AcceleratedOptimizer.step", record_step)


def integrate_trainer(module: Any, host: Host) -> None:
    def followed_by(work: Callable[[_Journals, str], None]) -> Function:
        def with_folder(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(trainer, *args, **kwargs)
            folder = next(iter((*args, *kwargs.values())), None)
            if folder is not None and (journals := _journals.get(trainer.accelerator)) is not None:
                journals.run_local(work, journals, folder)
            return result

        return with_folder

    host.wrap(module, "Trainer._save_optimizer_and_scheduler", followed_by(_Journals.save_origins))
    host.wrap(module, "Trainer._load_optimizer_and_scheduler", followed_by(_Journals.load_origins))


JOURNAL = Integration(
    name="plain-journal",
    summary="With journal set, writes it for Trainer and accelerate runs without DeepSpeed too.",
    module="accelerate.accelerator",
    install=integrate_accelerator,
)
TRAINER_RESUME = Integration(
    name="plain-journal-resume",
    summary="Lets a Trainer without DeepSpeed continue the journal of the checkpoint that it resumes.",
    module="transformers.trainer",
    install=integrate_trainer,
)
