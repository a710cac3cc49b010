"""An ordinary DeepSpeed script, which knows nothing of the plugin. docs/tutorial.md runs it on two CPU ranks.

It loads pretrained weights once the engine is built, trains for three steps, and saves. With --resume, it goes on
from that checkpoint.
"""

import argparse
import importlib

import deepspeed
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--config", default="examples/ds_config.json")
parser.add_argument("--output", default="build/checkpoints")
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

# On the CPU, DeepSpeed would spend most of a minute compiling a faster all-reduce, which this model does not need.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None

torch.manual_seed(0)
pretrained, model = (torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 4)) for _ in range(2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=options.config)

if options.resume:
    engine.load_checkpoint(options.output)
else:
    model.load_state_dict(pretrained.state_dict())

for _ in range(3):
    torch.manual_seed(engine.global_steps * engine.world_size + engine.global_rank)
    inputs = 4 * torch.randn(engine.train_micro_batch_size_per_gpu(), 16)
    targets = pretrained(inputs).detach() + 0.1 * torch.randn(len(inputs), 4)
    loss = torch.nn.functional.mse_loss(engine(inputs.to(engine.device)), targets.to(engine.device))
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {engine.global_steps}: loss {loss.item():.2f}", flush=True)

engine.save_checkpoint(options.output)
torch.distributed.destroy_process_group()
