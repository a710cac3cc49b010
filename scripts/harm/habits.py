"""What scripts do beside the plain loop."""

from __future__ import annotations

import copy
import functools
import math
from typing import TYPE_CHECKING, Any

import deepspeed
import torch
from torch import nn
from torch.utils import checkpoint

if TYPE_CHECKING:
    from .training import ScriptRun


class Habit:
    """Something that a script does at some moments of its run. What it passes to `run.note` must match stock."""

    def __init__(self, run: ScriptRun) -> None:
        self.run = run

    def on_model(self) -> None: ...
    def on_parameters(self, params: list[Any]) -> None: ...
    def on_engine(self) -> None: ...
    def before_forward(self, step: int, micro: int) -> None: ...
    def after_backward(self) -> None: ...
    def after_step(self, step: int) -> None: ...

    def on_loss(self, loss: Any) -> Any:
        return loss


class SpareHead(Habit):
    """Adds a layer that the forward never uses, so that the plugin traces the model in search of the cause."""

    def on_model(self) -> None:
        self.run.model.spare = nn.Linear(5, 3)


class Evaluate(Habit):
    def after_step(self, step: int) -> None:
        if step % 5 == 4:
            self.run.engine.eval()
            with torch.no_grad():
                self.run.note(self.run.engine(**self.run.batch())["loss"])
            self.run.engine.train()


class Ema(Habit):
    """Keeps an average in a deep copy, which it takes while the plugin may be tracing the model."""

    def after_step(self, step: int) -> None:
        if step == 8:
            self.average = copy.deepcopy(self.run.model).eval()
            self.run.note([len(module._forward_hooks) for module in self.average.modules()])
        elif step > 8:
            with torch.no_grad():
                for average, param in zip(self.average.parameters(), self.run.model.parameters()):
                    average.lerp_(param, 0.1)


class EmaInside(Habit):
    """Adds a submodule that is neither frozen nor in an optimizer, as many a LightningModule does."""

    def on_parameters(self, params: list[Any]) -> None:
        self.run.model.average = nn.Linear(5, 3)


class ReferenceEngine(Habit):
    def on_model(self) -> None:
        config = self.run.script.deepspeed_config("")
        stage = 3 if self.run.script.stage == 3 else 0
        config["zero_optimization"] = {"stage": stage, "stage3_prefetch_bucket_size": 0}
        self.engine = deepspeed.initialize(model=self.run.new_model().eval(), config=config)[0]

    def on_loss(self, loss: Any) -> Any:
        with torch.no_grad():
            baseline = self.engine(**self.run.batch())["loss"]
        return loss - baseline


class SecondEngine(Habit):
    """Trains a critic in turns with the model, and freezes it in between."""

    def on_engine(self) -> None:
        self.critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
        config = {**self.run.engine.config, "gradient_accumulation_steps": 1}
        config["zero_optimization"] = {"stage": self.run.script.stage, "reduce_bucket_size": 100}
        optimizer = torch.optim.SGD(self.critic.parameters(), 0.1)
        self.engine = deepspeed.initialize(model=self.critic, optimizer=optimizer, config=config)[0]

    def after_step(self, step: int) -> None:
        self.critic.requires_grad_(True)
        loss = self.engine(torch.randn(2, 3).to(self.run.dtype)).float().square().mean()
        self.engine.backward(loss)
        self.critic.requires_grad_(False)
        self.engine.step()
        self.run.note(loss)


class SecondOptimizer(Habit):
    """Trains a temperature inside the model with an optimizer of its own."""

    def on_parameters(self, params: list[Any]) -> None:
        self.temperature = self.run.model.temperature = nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.SGD([self.temperature], 1e-6)

    def on_loss(self, loss: Any) -> Any:
        return loss * self.temperature.float().squeeze()

    def after_step(self, step: int) -> None:
        if self.temperature.grad is not None and self.temperature.grad.isfinite().all():
            self.optimizer.step()
        self.optimizer.zero_grad()


class ReadNorm(Habit):
    def after_step(self, step: int) -> None:
        norm = self.run.engine.get_global_grad_norm()
        if hasattr(norm, "item"):
            torch.stack([norm.detach().cpu(), torch.isfinite(norm).float(), (2 * norm).float()]).tolist()


class Resume(Habit):
    def after_step(self, step: int) -> None:
        if step == 10:
            self.run.engine.save_checkpoint(f"{self.run.folder}/checkpoint")
            torch.distributed.barrier()
            self.run.engine.load_checkpoint(f"{self.run.folder}/checkpoint")


class WarmUp(Habit):
    def on_engine(self) -> None:
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.run.optimizer, lambda step: step / 30)

    def after_step(self, step: int) -> None:
        self.scheduler.step()


class ZeroGrad(Habit):
    def before_forward(self, step: int, micro: int) -> None:
        (self.run.engine, self.run.model, self.run.optimizer)[step % 3].zero_grad()


class RepeatClipping(Habit):
    """Reads the norm, and repeats the config's limit."""

    def after_backward(self) -> None:
        if self.run.engine.is_gradient_accumulation_boundary():
            for limit in (math.inf, self.run.script.clip or math.inf):
                nn.utils.clip_grad_norm_(self.run.model.parameters(), limit)


class MoveData(Habit):
    """Gives a weight new storage, as cuDNN's flatten_parameters and the hybrid engine do."""

    def on_engine(self) -> None:
        param = self.run.trainable[0]
        param.data = param.data.clone()


class FreezeBeforeStep(Habit):
    def before_forward(self, step: int, micro: int) -> None:
        self.run.trainable[-1].requires_grad_(True)

    def after_backward(self) -> None:
        self.run.trainable[-1].requires_grad_(False)


class FreezeForAWhile(Habit):
    def before_forward(self, step: int, micro: int) -> None:
        self.run.trainable[0].requires_grad_(not 3 <= step < 9)


class ThawLate(Habit):
    def before_forward(self, step: int, micro: int) -> None:
        self.run.trainable[0].requires_grad_(step >= 2)


class OptimizeFrozen(Habit):
    """The optimizer is given model.parameters(), with the frozen ones."""

    def on_parameters(self, params: list[Any]) -> None:
        params += [param for param in self.run.model.parameters() if not param.requires_grad]


class SwapAdapters(Habit):
    def on_model(self) -> None:
        model = self.run.model
        model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
        model.base_model.set_adapter(["default", "other"])

    def before_forward(self, step: int, micro: int) -> None:
        self.run.model.set_adapter(("default", "other")[micro % 2])


class Checkpointing(Habit):
    """The checkpointing is selective, so the recomputation must run exactly the operations of the forward."""

    def on_model(self) -> None:
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        if hasattr(self.run.model, "gradient_checkpointing_enable"):
            self.run.model.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            layers = self.run.model.layers
            layers.forward = functools.partial(
                checkpoint.checkpoint, layers.forward, use_reentrant=False, context_fn=contexts
            )


HABITS: dict[str, type[Habit]] = {
    "spare_head": SpareHead,
    "evaluate": Evaluate,
    "ema": Ema,
    "ema_inside": EmaInside,
    "reference_engine": ReferenceEngine,
    "second_engine": SecondEngine,
    "second_optimizer": SecondOptimizer,
    "read_norm": ReadNorm,
    "resume": Resume,
    "warm_up": WarmUp,
    "zero_grad": ZeroGrad,
    "repeat_clipping": RepeatClipping,
    "move_data": MoveData,
    "freeze_before_step": FreezeBeforeStep,
    "freeze_for_a_while": FreezeForAWhile,
    "thaw_late": ThawLate,
    "optimize_frozen": OptimizeFrozen,
    "swap_adapters": SwapAdapters,
    "checkpointing": Checkpointing,
    # The training loop itself looks for these.
    "bare_backward": Habit,
    "call_model_directly": Habit,
}
