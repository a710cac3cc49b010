"""Trains a case with real DeepSpeed, inside one rank, the way a user's script would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...compat import adapters
from ...compat.engine import Engine
from ...compat.optimizers.adapter import OptimizerAdapter
from ...errors import GradfixError
from ...runtime.state import adapter_of
from ...step.record import StepRecord
from ...utils.lazy import accelerator
from ...utils.types import Tensor
from . import model, schedules
from .case import Case
from .checkpoints import TAG, UNIVERSAL_TAG, save_universal
from .splitting import share_of

Pieces = dict[str, tuple[int, Any]]  # by parameter: where this rank's part starts, and the part, as a numpy array
_LOAD_ARGUMENTS = {"weights": {"load_optimizer_states": False}, "module": {"load_module_only": True}}


@dataclass
class Snapshot:
    """What one rank holds after a step."""

    weights: Pieces
    masters: Pieces
    norm: float | None
    record: StepRecord | None  # last_step(), in a patched run
    applied: bool
    skipped_steps: int
    scheduler_steps: int


def make_optimizer(case: Case, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    if case.fused and case.optimizer == "adam" and accelerator().device_name() != "cpu":
        return model.make_optimizer(case, groups, DeepSpeedCPUAdam if case.offload else FusedAdam)
    optimizer = model.make_optimizer(case, groups)
    if case.fused:  # The engine only checks isinstance(optimizer, FusedAdam).
        optimizer.__class__ = type(type(optimizer).__name__, (type(optimizer), FusedAdam), {"set_grad_none": True})
    return optimizer


class Trainee:
    """One rank's engine for a case. `adjust` may change the model before the engine is built."""

    def __init__(self, case: Case, first_step: int = 0, adjust: Callable[[model.Model], object] | None = None) -> None:
        import deepspeed

        self.case, self.model = case, model.Model(case)
        all_names = [name for name, _ in self.model.named_parameters()]
        if adjust is not None:
            adjust(self.model)
        module, self.params, mpu = share_of(case, self.model)
        groups = model.parameter_groups(case, self.params, all_names)
        if case.experts:
            groups[-1].update(moe=True, name=groups[-1]["params"][0].group_name)
        self.optimizer = optimizer = make_optimizer(case, groups)
        own_scheduler = None if case.scheduler else schedules.in_pytorch(None, optimizer)
        config = {**case.deepspeed_config(first_step), **schedules.in_config(case.scheduler, optimizer)}
        self.engine, _, _, self.scheduler = deepspeed.initialize(
            model=module, optimizer=optimizer, lr_scheduler=own_scheduler, mpu=mpu, config=config
        )
        self.replica = self.engine.mpu.get_data_parallel_rank() if self.engine.mpu else self.engine.global_rank
        self.device = accelerator().current_device_name()

    @functools.cached_property
    def adapter(self) -> OptimizerAdapter:
        """An adapter of our own, since a stock engine has none. Use it only for reading."""
        adapter = adapters.adapter_for(Engine(self.engine))
        if adapter is None:
            raise GradfixError(f"{type(self.engine.optimizer).__name__} is not covered.")
        return adapter

    def step(self, index: int) -> None:
        case = self.case
        # A pipeline takes all its micro-batches in one call.
        for micro in range(1 if case.pipeline else case.accumulation):
            model.freeze(case, self.params, index, micro)
            self.model.optional.active = case.uses_optional(index, micro, self.replica)
            handle = model.inject_fault(case, self.params, index, micro, self.replica)
            if case.pipeline:
                self.engine.train_batch(self.batch(index, each) for each in range(case.accumulation))
            else:
                self._micro_step(index, micro)
            if handle is not None:
                handle.remove()

    def save(self, step: int, folder: Path) -> None:
        if self.case.load == "universal":
            save_universal(self.engine, folder)
        else:
            self.engine.save_checkpoint(str(folder), TAG)
        if self.case.earlier_tag:
            self.step(step)
            self.engine.save_checkpoint(str(folder), "later")
        torch.distributed.barrier()

    def edit_weights(self) -> None:
        from deepspeed.runtime.zero import GatheredParameters

        def write(name: str, param: Any, change: Callable[[str, torch.Tensor], object]) -> None:
            with GatheredParameters([param], modifier_rank=0, enabled=hasattr(param, "ds_id")), torch.no_grad():
                if self.replica == 0 or not hasattr(param, "ds_id"):
                    change(name, param)

        def edit(name: str, weight: torch.Tensor) -> None:
            kept[name] = weight.clone()
            model.edit(name, weight)

        kept: dict[str, torch.Tensor] = {}
        for name, param in self.params.items():
            if name in ("middle.weight", "head.bias"):
                write(name, param, edit)
                if self.case.edit == "swap":
                    write(name, param, lambda name, weight: weight.copy_(kept[name]))

    def batch(self, step: int, micro: int) -> tuple[torch.Tensor, torch.Tensor]:
        return model.batch(self.case, step, micro, self.replica, self.device)

    def _micro_step(self, step: int, micro: int) -> None:
        case, engine = self.case, self.engine
        last = micro == case.accumulation - 1
        steps_each = case.boundaries in ("auto", "manual")
        if case.discards and not micro:
            engine.backward(model.loss_of(case, engine, self.model, *self.batch(step + 1, micro)))
        if case.zero_grad and (steps_each or not micro):
            owners = {"engine": engine, "model": self.model, "wrapper": engine.optimizer, "optimizer": self.optimizer}
            owners[case.zero_grad].zero_grad()
        if case.boundaries not in ("auto", "repeated"):
            engine.set_gradient_accumulation_boundary(last)
        with engine.no_sync() if case.boundaries == "no_sync" and not last else nullcontext():
            x, target = self.batch(step, micro)
            if not case.caller_divides:
                engine.backward(model.loss_of(case, engine, self.model, x, target))
            elif case.loss == "inside":  # As in Trainer, the forward divides, and its output is the loss.
                target[:, -1] /= case.accumulation
                engine.backward(engine(x, target), scale_wrt_gas=False)
            else:
                loss = model.loss_of(case, engine, self.model, x, target)
                engine.backward(loss / case.accumulation, scale_wrt_gas=False)
        model.freeze(case, self.params, step, micro, after_backward=True)
        if case.script_clips and last:
            torch.nn.utils.clip_grad_norm_(engine.parameters(), case.clip_at(step) or float("inf"))
        if last or steps_each:
            engine.step()

    def snapshot(self) -> Snapshot:
        def copied(tensor: torch.Tensor) -> Any:
            return tensor.detach().flatten().to("cpu", torch.float32, copy=True).numpy()  # Tensors pickle slowly.

        weights = {}
        for name, param in self.params.items():
            part = getattr(param, "ds_tensor", param)
            start = self.replica * part.numel() if part is not param else 0
            weights[name] = start, copied(part)[: max(0, getattr(param, "ds_numel", part.numel()) - start)]
        names: dict[Tensor, str] = {param: name for name, param in self.params.items()}
        masters = {
            names[piece.param]: (piece.param_start, copied(piece.of(piece.master)))
            for piece in self.adapter.master_slices
        }
        engine, adapter = self.engine, adapter_of(self.engine)
        return Snapshot(
            weights,
            masters,
            None if (norm := engine.get_global_grad_norm()) is None else float(norm),
            adapter.history.last if adapter else None,
            engine.was_step_applied(),
            engine.skipped_steps,
            self.scheduler.last_batch_iteration + 1 if self.case.scheduler else self.scheduler.last_epoch,
        )


def resume(case: Case, step: int, folder: Path) -> Trainee:
    def forget_weights(fresh: model.Model) -> None:
        for param in fresh.parameters():
            param.data += 1

    trainee = Trainee(case, step, forget_weights)
    tag = UNIVERSAL_TAG if case.load == "universal" else TAG if case.earlier_tag else None
    trainee.engine.load_checkpoint(str(folder), tag, **_LOAD_ARGUMENTS.get(case.load, {}))
    return trainee
