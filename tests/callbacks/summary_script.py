"""A raw loop that simply exits. Its first engine is healthy, the second meets a NaN, and the third gets an edit."""

import gc
import importlib
import sys

import deepspeed
import torch

import ds_gradfix

importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # It takes 45 s to compile.
ds_gradfix.apply(disable=["weight-edits"])
for name, stage in (("healthy", 0), ("nan", 0), ("edited", 2)):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100},
        "csv_monitor": {"enabled": True, "output_path": sys.argv[1], "job_name": name},
    }
    model = torch.nn.Linear(4, 4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for step in (1, 2):
        if (name, step) == ("edited", 2):
            model.weight.data.add_(1)
        is_bad = (name, step, engine.global_rank) == ("nan", 2, 1)
        engine.backward(engine(torch.full((1, 4), torch.nan if is_bad else 1.0)).sum())
        engine.step()
    del engine, model, _
    gc.collect()
torch.distributed.destroy_process_group()
