"""Fabric steps DeepSpeed's optimizer wrapper, and never the engine."""

import math

import pytest
import torch
from helpers import on_ranks
from script_loops import start, update_of

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = [
    pytest.mark.any_release,
    pytest.mark.skipif(within(installed_release(), "<0.16"), reason="Lightning refuses this release on a new torch"),
]


def train(stage, plugin, gradients):
    from lightning import fabric as library

    class OnAnyDevice(library.strategies.DeepSpeedStrategy):
        setup_environment = library.strategies.DDPStrategy.setup_environment  # DeepSpeedStrategy's checks for CUDA.

    switch_plugin(plugin)
    strategy = OnAnyDevice(
        config=Case(stage).deepspeed_config(),
        parallel_devices=[torch.device("cpu", rank) for rank in range(2)],
        cluster_environment=library.plugins.environments.TorchElasticEnvironment(),
    )
    (fabric := library.Fabric(strategy=strategy, accelerator="cpu", devices=2)).launch()
    model = probe.make_model((4,))
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1))
    for gradient in gradients:
        fabric.backward(model([gradient]))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad()
    return strategy.model


@pytest.mark.parametrize("stage", [2, 3])
def test_its_steps_are_clipped_audited_and_counted(stage):
    def work():
        assert float(probe.read(train(stage, None, [5.0] * 3)).norm()) == 30
        with captured_messages() as warnings:
            engine = train(stage, {}, [5.0, math.nan, 5.0, 5.0])
        assert float(probe.read(engine).norm()) == pytest.approx(1.5)
        assert engine.global_steps == 0 and ds_gradfix.last_step(engine).step == 4
        assert {"gradient", "clipping", "update"} <= set(ds_gradfix.last_audit(engine).passed)
        with pytest.raises(ds_gradfix.GradfixError, match="stops at step 3: 2 steps in a row"):
            train(stage, {"max_skipped_steps": 2}, [5.0, math.nan, math.nan])
        return warnings

    prepare_cpu()
    import lightning.fabric  # noqa: F401

    (warning,) = on_ranks(work, ranks=2)
    assert warning.startswith("Step 2 was skipped on all ranks (1 so far)")


@pytest.mark.parametrize(
    "case", [Case(0, "fp16"), Case(0, "bf16"), Case(1, "bf16", accumulation_dtype="fp32")], ids=str
)
def test_such_steps_are_right_under_the_other_wrappers(case):
    def work():
        with captured_messages() as warnings:
            engine, _ = start(case)
            for gradient in (2.0, math.nan, 4.0):
                engine.backward(engine([gradient, 0.0]))
                engine.optimizer.step(), engine.optimizer.zero_grad()
        assert update_of(engine) == [6.0, 0.0] and ds_gradfix.last_step(engine).step == 3
        assert {"gradient", "update"} <= set(ds_gradfix.last_audit(engine).passed)
        return [text for text in warnings if "was skipped" not in text]

    assert on_ranks(work) == []
