"""Runs a script inside one rank."""

from __future__ import annotations

import hashlib
import math
import tempfile
import warnings
from dataclasses import dataclass
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.runtime.zero.partition_parameters import Init

from ds_gradfix import status
from ds_gradfix.verify.harness.plugin import Plugin, captured_messages, latest_audit, switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay.model import DTYPES

from . import models, optimizers
from .habits import HABITS
from .script import NAN_STEP, STEPS, Script


@dataclass
class ScriptResult:
    digest: str  # a hash of every loss, of what the habits have noted, and of the last weights and buffers
    finite: bool
    spare_has_moved: bool  # Stock decays a layer that is never used, so that one is not in the digest.
    graphs: set[str]  # the operations of each graph that was compiled
    messages: list[str]  # the plugin's warnings
    python_warnings: set[str]
    active: set[str]
    not_judged: set[str]  # the checks that some audit has left out


def _zeroed_padding() -> Any:
    """Older releases leave ZeRO-3's padding uninitialised, and Adafactor reads it: a run would be ruined by chance."""
    partition = Init._partition_param

    def partition_and_zero(self: Any, param: Any, *args: Any, **kwargs: Any) -> None:
        partition(self, param, *args, **kwargs)
        own = param.ds_tensor.data
        own[max(0, param.ds_numel - torch.distributed.get_rank() * len(own)) :] = 0

    return mock.patch.object(Init, "_partition_param", partition_and_zero)


class ScriptRun:
    """Builds a script's model and engine in one rank, and calls its habits at each moment of the training."""

    def __init__(self, script: Script) -> None:
        self.script, self.dtype, self.rank = script, DTYPES[script.precision], torch.distributed.get_rank()
        self.folder, self.graphs, self.not_judged = str(scratch_folder()), set(), set()
        self.hash, self._batches = hashlib.sha256(), 0
        self.habits = [HABITS[name](self) for name in script.habits]
        self.model = self.new_model()
        self._at("on_model")
        self.trainable = [param for param in self.model.parameters() if param.requires_grad]
        params = list(self.trainable)
        self._at("on_parameters", params)
        self.optimizer = optimizers.build(script.optimizer, self.model, params)
        config = script.deepspeed_config(tempfile.mkdtemp(dir=self.folder))
        model = self._compiled_model()
        with _zeroed_padding():
            self.engine = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)[0]
        if script.optimizer == "badam":
            self.optimizer.ds_optimizer = self.engine.optimizer
        self.forward = self.model if "call_model_directly" in script.habits else self.engine
        if script.compiled == "by_engine":
            self.engine.compile(backend=self._backend)
        elif script.compiled == "engine":
            self.forward = torch.compile(self.engine, backend=self._backend)
        self._at("on_engine")

    def new_model(self) -> Any:
        torch.manual_seed(self.script.seed)
        return models.build(self.script.model, self.script.adapter).to(self.dtype)

    def batch(self) -> dict[str, Any]:
        self._batches += 1
        return models.batch(self.script.model, 10 * self._batches + self.rank, self.dtype)

    def note(self, value: Any) -> None:
        self.hash.update(repr(value.tolist() if torch.is_tensor(value) else value).encode())

    def train(self) -> None:
        script = self.script
        for step in range(STEPS):
            for micro in range(script.accumulation):
                self._at("before_forward", step, micro)
                loss = self.forward(**self.batch())["loss"]
                for habit in self.habits:
                    loss = habit.on_loss(loss)
                self.note(loss)
                if script.nan and step == NAN_STEP and self.rank == script.ranks - 1:
                    loss = loss * math.nan
                self.engine.scale(loss).backward() if "bare_backward" in script.habits else self.engine.backward(loss)
                self._at("after_backward")
                self.engine.step()
            self._at("after_step", step)
            if record := latest_audit(self.engine):
                self.not_judged.update(record.not_judged)

    def weights(self) -> list[Any]:
        """This rank's part, without ZeRO-3's padding."""
        return [
            param.ds_tensor[: max(0, param.ds_numel - self.rank * len(param.ds_tensor))]
            if hasattr(param, "ds_id")
            else param
            for param in self.model.parameters()
        ]

    def _at(self, moment: str, *args: Any) -> None:
        for habit in self.habits:
            getattr(habit, moment)(*args)

    def _backend(self, graph: Any, inputs: object) -> Any:
        # Older torch calls a module by a name that it makes from those of the arguments that lead to it.
        calls = (
            type(graph.get_submodule(node.target)) if node.op == "call_module" else node.target
            for node in graph.graph.nodes
            if node.op.startswith("call")
        )
        self.graphs.add(" ".join(getattr(target, "__name__", str(target)) for target in calls))
        return graph.forward

    def _compiled_model(self) -> Any:
        model, way = self.model, self.script.compiled
        if way in ("model", "whole_graph"):
            return torch.compile(model, backend=self._backend, fullgraph=way == "whole_graph")
        if way == "layer":
            next(model.children()).compile(backend=self._backend)
        elif way == "function":  # Nothing on the model then shows that its layers run inside a graph.
            compiled = torch.compile(model.forward, backend=self._backend)
            model.forward = lambda **inputs: compiled(**inputs)
        return model


def _trains_to_the_end(training: ScriptRun) -> bool:
    """With NaN in the weights, fp16's loss scaler gives up on all ranks at once. That is a ruined run, not a crash."""
    try:
        training.train()
    except Exception as error:
        if "loss scale already at minimum" not in str(error):
            raise
        return False
    return True


def run(script: Script, plugin: Plugin | None) -> ScriptResult:
    switch_plugin(plugin)
    torch.compiler.reset()
    if "torchao_8bit" in optimizers.RUNNABLE:  # It would spend a minute on compiling its step.
        torch.compiler.set_stance("default" if script.compiled else "force_eager")
    with captured_messages() as messages, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        training = ScriptRun(script)
        names = [name for name, _ in training.model.named_parameters()]
        spare = {name: it.clone() for name, it in zip(names, training.weights()) if name.startswith("spare.")}
        ended = _trains_to_the_end(training)
    weights = dict(zip(names, training.weights()))
    spare_has_moved = not all(weights[name].equal(before) for name, before in spare.items())
    for weight in (*(weights[name] for name in names if name not in spare), *training.model.buffers()):
        training.note(weight)
    return ScriptResult(
        training.hash.hexdigest(),
        ended and all(weight.isfinite().all() for weight in training.weights()),
        spare_has_moved,
        training.graphs,
        messages,
        {str(each.message)[:60] for each in caught if each.category is not ResourceWarning},
        {name for name, patch in status(training.engine).patches.items() if patch.state == "active"},
        training.not_judged,
    )
