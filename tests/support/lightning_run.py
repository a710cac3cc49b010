"""One rank of a Lightning job whose second step has a NaN gradient."""

import csv
import math
from pathlib import Path

import ds_gradfix
from ds_gradfix.utils.lazy import accelerator
from ds_gradfix.verify.harness.ranks import scratch_folder


def train_with_lightning(own_limit=None):
    """With `own_limit`, the module calls clip_gradients() itself, and Trainer has no limit."""
    import lightning
    import torch
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    ds_gradfix.apply()

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(5, 5)
            torch.nn.init.eye_(self.layer.weight)  # A random weight may give a norm under the clip limit.
            torch.nn.init.ones_(self.layer.bias)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean() * (math.nan if (index, self.global_rank) == (1, ranks - 1) else 1)

        def on_before_optimizer_step(self, optimizer):
            if own_limit:
                self.clip_gradients(optimizer, own_limit, "norm")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class OnAnyDevice(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment  # DeepSpeedStrategy's only adds a check for CUDA.

    ranks, on_cpu = torch.distributed.get_world_size(), accelerator().device_name() == "cpu"
    strategy = (OnAnyDevice if on_cpu else DeepSpeedStrategy)(
        stage=2,
        reduce_bucket_size=100,
        cluster_environment=TorchElasticEnvironment(),
        parallel_devices=[torch.device(accelerator().device_name(), rank) for rank in range(ranks)],
    )
    logger = CSVLogger(scratch_folder())
    quiet = dict(
        logger=logger,
        log_every_n_steps=2,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=scratch_folder(),
    )
    devices = dict(accelerator=accelerator().device_name(), devices=ranks)
    limit = None if own_limit else 0.5
    trainer = lightning.Trainer(strategy=strategy, max_epochs=1, gradient_clip_val=limit, **devices, **quiet)
    task = Task()
    trainer.fit(task, torch.utils.data.DataLoader(torch.ones(16, 5), batch_size=2))
    written = Path(logger.log_dir, "metrics.csv").read_text().splitlines() if trainer.is_global_zero else []
    return strategy.model.skipped_steps, bool(task.layer.weight.isfinite().all()), list(csv.DictReader(written))
