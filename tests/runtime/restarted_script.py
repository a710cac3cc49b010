"""A user's script under torchrun. In the first attempt, one host's worker fails after its first step."""

import importlib
import os
import signal
import sys
from pathlib import Path

import deepspeed
import torch

importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # It takes 45 s to compile.
host, failed = os.environ["HOST_NAME"], Path("failed")
first_attempt = not failed.exists()
model = torch.nn.Linear(3, 3)
config = {"train_micro_batch_size_per_gpu": 1}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
engine.backward(engine(torch.ones(1, 3)).sum())
engine.step()
if first_attempt and host == "second":
    failed.touch()
    os._exit(1)
if first_attempt:
    signal.pause()  # So a rank waits in a collective, until its agent ends it.
sys.stdout.write(f"{host} took {engine.global_steps} step after {os.environ['TORCHELASTIC_RESTART_COUNT']} restarts\n")
torch.distributed.destroy_process_group()
