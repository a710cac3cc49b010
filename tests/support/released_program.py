"""A program for release 1376edb, under which it wrote the folder of that name. Never change either for new code."""

import contextlib
import dataclasses
import io
import json

import ds_gradfix
from ds_gradfix.cli import main
from ds_gradfix.configs import ConfigError, read_config

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100, "allgather_bucket_size": 100},
}


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main([*arguments, "--json"])
    return {"code": code, **json.loads(output.getvalue())}


def train(plugin, load=None, save=None):
    """Two steps, and with `save` a checkpoint and two more."""
    import deepspeed
    import torch

    if plugin:
        ds_gradfix.apply(
            disable=["moe-scale"], enable=[], grad_norm="post_clip", max_skipped_steps=5, audit_every=10, strict=False
        )
    torch.manual_seed(int(load is not None))
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    if load:
        engine.load_checkpoint(load)
    while engine.global_steps < 4:
        rows = torch.arange(8.0).view(2, 4).add(engine.global_steps + 9 * torch.distributed.get_rank()).sin()
        engine.backward((engine(rows) - 1).square().mean())
        engine.step()
        if save and engine.global_steps == 2:
            engine.save_checkpoint(save)
    seen = {"weights": model.weight.flatten().tolist()}
    if plugin:
        seen.update(step=dataclasses.asdict(ds_gradfix.last_step(engine)), status=ds_gradfix.status(engine).to_dict())
        assert dict(ds_gradfix.status()) == seen["status"] and ds_gradfix.params_with_grad([]) == []
        ds_gradfix.unapply()
    return seen


def without_training():
    assert issubclass(ConfigError, ds_gradfix.GradfixError)
    misspelt = json.dumps({**CONFIG, "gradient_cliping": 1})
    return {
        "exports": dict.fromkeys(ds_gradfix.__all__),
        "read_config": dataclasses.asdict(read_config(json.dumps(CONFIG))),
        "check": command("check", misspelt, "--deepspeed", "0.17.6", "--steps", "100"),
        "status": command("status"),
    }
