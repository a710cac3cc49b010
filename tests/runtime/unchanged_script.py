"""A user's script that knows nothing of the plugin. Its one step has a NaN gradient."""

import importlib
import sys

import deepspeed
import torch

importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # It takes 45 s to compile.
model = torch.nn.Linear(3, 3)
config = {"train_micro_batch_size_per_gpu": 1}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
engine.backward(engine(torch.full((1, 3), torch.nan if engine.global_rank == 1 else 1.0)).sum())
engine.step()
sys.stdout.write(f"rank {engine.global_rank} of {engine.world_size} skipped {engine.skipped_steps}\n")
# Without this, a thread of gloo's may still be letting go of a tensor while Python ends, which aborts the process.
torch.distributed.destroy_process_group()
