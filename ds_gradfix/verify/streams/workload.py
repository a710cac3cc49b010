"""The training run that is checked. It reads nothing back between steps, because that would order the streams."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from ...utils.lazy import accelerator
from ...utils.shadow import shadowed
from ...utils.types import Node, Tensor
from ..harness.plugin import latest_audit
from ..replay.case import Case
from ..replay.model import Model
from ..replay.trainee import Trainee
from .report import TrainingResult, Usage


def _shrink_bias(model: Model) -> None:
    model.head.bias = torch.nn.Parameter(model.head.bias.detach()[:1].clone())


class Workload:
    def __init__(self, case: Case, usage: Usage) -> None:
        self.case = case
        self.trainee = Trainee(case, adjust=_shrink_bias if usage.scalar_param else None)
        self._loop_stream = accelerator().Stream() if usage.own_stream else accelerator().current_stream()
        # The batches are loaded ahead, because a blocking copy to the device would synchronize the stream.
        micro_steps = itertools.product(range(case.steps), range(case.accumulation))
        self._batches = {each: self.trainee.batch(*each) for each in micro_steps}
        self._losses: list[Tensor] = []
        self._accused: set[str] = set()
        self._accumulators: list[Node] = []
        self.side_stream: Any = accelerator().Stream() if usage.side_layers else None
        self.side_params = [each for name, each in self.trainee.params.items() if name.startswith(usage.side_layers)]
        self.trainee.model.register_forward_hook(self._after_forward)
        for param in self.side_params:
            self._move_to_side_stream(param)

    def after_gradients(self, params: Iterable[Tensor], action: Callable[[], object]) -> None:
        """Calls the action after DeepSpeed's own hook on each parameter."""

        def hook(*gradients: object) -> None:
            action()

        for param in params:
            with _gathered(param):
                expand = param.expand_as(param).grad_fn
            accumulator = expand.next_functions[0][0] if expand else None
            assert accumulator is not None
            accumulator.register_hook(hook)
            self._accumulators.append(accumulator)  # The parameter refers to it only weakly.

    def train(self) -> None:
        self._loop_stream.wait_stream(accelerator().current_stream())
        with accelerator().stream(self._loop_stream), shadowed(self.trainee, batch=lambda *key: self._batches[key]):
            for index in range(self.case.steps):
                self.trainee.step(index)
                if record := latest_audit(self.trainee.engine):
                    self._accused.update(name for finding in record.findings for name in finding.parameters)

    def result(self) -> TrainingResult:
        accelerator().synchronize()
        masters = self.trainee.snapshot().masters
        weights = {name: part.tolist() for name, (_, part) in masters.items()}
        return TrainingResult([float(loss) for loss in self._losses], weights, tuple(sorted(self._accused)))

    def _move_to_side_stream(self, param: Tensor) -> None:
        """Computes the gradient and runs its hooks on the side stream, as if the layer's forward had run there."""
        stack = ExitStack()

        def enter(gradient: Tensor) -> Tensor:
            self.side_stream.wait_stream(accelerator().current_stream())
            gradient.record_stream(self.side_stream)
            stack.enter_context(accelerator().stream(self.side_stream))
            return gradient.clone()

        param.register_hook(enter)
        self.after_gradients([param], stack.close)

    def _after_forward(self, module: torch.nn.Module, inputs: object, output: Tensor) -> None:
        self._losses.append(output.detach().float().mean())
        if self.side_stream is not None:
            # Autograd joins the leaves' streams ahead of all final callbacks, so this one is queued first.
            output.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(self._join))

    def _join(self) -> None:
        accelerator().current_stream().wait_stream(self.side_stream)


def _gathered(param: Tensor) -> AbstractContextManager[None]:
    """Under ZeRO-3 a parameter is empty between uses, and its accumulator would remember that shape."""
    import deepspeed

    return deepspeed.zero.GatheredParameters([param])
