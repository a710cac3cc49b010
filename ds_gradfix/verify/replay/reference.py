"""Computes what plain PyTorch does with the same global batch. No DeepSpeed is involved."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from . import model, schedules
from .case import LOSS_SCALE, Case

Weights = Mapping[str, torch.Tensor]


@dataclass
class ExpectedStep:
    weights: Weights
    # For each tensor, the norm that its update would have if no terms cancelled. Rounding errors grow with this.
    error_scale: Mapping[str, float]
    idle: set[str]  # These have no gradient.
    skipped: bool
    norm_pre_clip: float
    norm_post_clip: float
    scheduler_steps: int


class Reference:
    """Replays each step from the engine's own weights, so that one bad step does not smear into the next."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        self.model = model.Model(case).to(device)
        self.params = dict(self.model.named_parameters())
        self.masters = {name: param.detach().float().cpu().clone() for name, param in self.params.items()}
        self.start_optimizer()

    def start_optimizer(self, scheduler_steps: int = 0) -> None:
        """As in PyTorch, a loaded scheduler sets no learning rate before its next step."""
        case = self.case
        self.optimizer = model.make_optimizer(case, model.parameter_groups(case, self.masters, list(self.params)))
        self.scheduler = schedules.in_pytorch(case.scheduler, self.optimizer)
        self.scheduler.last_epoch = scheduler_steps
        self.error_scale = dict.fromkeys(self.params, 0.0)

    def step(self, index: int, weights: Weights) -> ExpectedStep:
        for name, param in self.params.items():
            self.masters[name].copy_(weights[name].view_as(param)).grad = None
            param.data.copy_(self.masters[name])
        terms = self._micro_batch_gradients(index)
        means = {name: gradients.mean(0) for name, gradients in terms.items()}
        for name, mean in means.items():
            self.masters[name].grad = mean  # Clipping then scales it in place.
        trained = [self.masters[name] for name in terms]

        norm = float(torch.nn.utils.clip_grad_norm_(trained, self.case.clip_at(index) or float("inf")))
        skipped = not norm < float("inf")
        clipped = norm if skipped else float(torch.cat([mean.flatten() for mean in means.values()]).norm())
        if not skipped:
            lrs = {master: group["lr"] for group in self.optimizer.param_groups for master in group["params"]}
            for name, gradients in terms.items():
                size = lrs[self.masters[name]] * float(gradients.abs().mean(0).norm()) * (clipped / norm if norm else 1)
                # Momentum carries earlier errors along.
                carried = 0 if self.case.optimizer == "sgd" else self.error_scale[name] / 2
                self.error_scale[name] = size + carried
            self.optimizer.step()
            self.scheduler.step()
        after = {name: master.flatten().clone() for name, master in self.masters.items()}
        idle = set(self.params) - set(terms)
        return ExpectedStep(after, self.error_scale, idle, skipped, norm, clipped, self.scheduler.last_epoch)

    def _micro_batch_gradients(self, step: int) -> dict[str, torch.Tensor]:
        """Returns one row per micro-batch and rank, for each parameter that any of them has used."""
        case = self.case
        scale = LOSS_SCALE if "fp16" in (case.precision, case.autocast) else 1
        rows: dict[str, list[torch.Tensor]] = {name: [] for name in self.params}
        used: set[str] = set()
        for micro, replica in itertools.product(range(case.accumulation), range(case.replicas)):
            model.freeze(case, self.params, step, micro)
            self.model.zero_grad(set_to_none=True)
            self.model.optional.active = case.uses_optional(step, micro, replica)
            handle = model.inject_fault(case, self.params, step, micro, replica)
            loss = model.loss_of(case, self._forward, self.model, *model.batch(case, step, micro, replica, self.device))
            (loss * scale / case.accumulation).backward()
            if handle is not None:
                handle.remove()
            used.update(name for name, param in self.params.items() if param.grad is not None)
            for name, gradients in rows.items():
                param = self.params[name]
                gradient = torch.zeros_like(param) if param.grad is None else param.grad
                gradients.append(gradient.float().cpu() * case.accumulation / scale)
        return {name: torch.stack(gradients) for name, gradients in rows.items() if name in used}

    def _forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        dtype = model.DTYPES[self.case.autocast or "bf16"]
        with torch.autocast(torch.device(self.device).type, dtype, enabled=self.case.autocast is not None):
            return self.model(*inputs)
