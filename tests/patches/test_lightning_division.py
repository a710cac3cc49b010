"""With accumulation, Lightning trains under DeepSpeed as it does under DDP."""

import importlib

import pytest
from helpers import on_ranks

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.versions import within

pytestmark = [
    pytest.mark.any_release,
    pytest.mark.skipif(within(installed_release(), "<0.16"), reason="Lightning refuses this release on a new torch"),
]


def update_of(pl, plugin, stage=2, epochs=1, checkpoint=None, factor=1, **sgd):
    """Each epoch has two steps on a gradient of 1. Returns how far the weight has moved, and the warnings."""

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(8))

        def training_step(self, batch, index):
            return self.weight.sum() * factor

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0, **sgd)

    class OnAnyDevice(pl.strategies.DeepSpeedStrategy):
        setup_environment = pl.strategies.DDPStrategy.setup_environment  # DeepSpeedStrategy's adds a check for CUDA.

    switch_plugin(plugin)
    environments = importlib.import_module(f"{pl.__name__}.plugins.environments")
    where = dict(cluster_environment=environments.TorchElasticEnvironment())
    if stage:
        devices = [torch.device("cpu", rank) for rank in range(2)]
        strategy = OnAnyDevice(stage=stage, reduce_bucket_size=100, parallel_devices=devices, **where)
    else:
        strategy = pl.strategies.DDPStrategy(**where)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_epochs=epochs, accumulate_grad_batches=4, **quiet
    )
    with captured_messages() as warnings:
        data = torch.utils.data.DataLoader(torch.ones(16, 1))
        trainer.fit(task := Task(), data, ckpt_path=checkpoint if epochs > 1 else None)
    if checkpoint and epochs == 1:
        trainer.save_checkpoint(checkpoint)
    return -float(task.weight.detach()[0]), warnings


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_loss_is_divided_once(package):
    def work():
        assert update_of(pl, None, stage=0) == (2, [])
        assert update_of(pl, None, stage=1) == (0.5, [])
        assert update_of(pl, AUDITED) == update_of(pl, AUDITED, stage=1) == (2, [])
        assert update_of(pl, AUDITED, stage=1, factor=4) == update_of(pl, AUDITED, stage=3, factor=4) == (2, [])
        return update_of(pl, {"observe": True}, stage=1)

    prepare_cpu()
    pl = importlib.import_module(package)
    moved, warnings = on_ranks(work, ranks=2)
    assert moved == 0.5 and any("lightning-division" in text for text in warnings)


def test_the_momentum_of_a_stock_checkpoint_is_fitted():
    def work():
        options = dict(checkpoint=str(scratch_folder() / "stock"), stage=1, momentum=0.5)
        return update_of(pl, None, **options)[0], update_of(pl, {}, epochs=2, **options)[0]

    prepare_cpu()
    pl = importlib.import_module("lightning.pytorch")
    before, after = on_ranks(work, ranks=2)
    assert (before, after - before) == ((1 + 1.5) / 4, 1.75 + 1.875)
