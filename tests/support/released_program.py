"""A program that uses only what the user docs of release 047412b show. Never change it to suit new code.

Under that release, it wrote the folder tests/release-047412b.
"""

import contextlib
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
SETTINGS = dict(disable=["moe-scale"], enable=[], grad_norm="post_clip", max_skipped_steps=5, audit_every=10)
SETTINGS.update(strict=False, observe=False, layer_norms_every=1, skip_spikes=10)
STEP_FIELDS = "step grad_norm_pre_clip grad_norm_post_clip clip_limit skipped skip_reason loss_scale"


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main([*arguments, "--json"])
    return {"code": code, **json.loads(output.getvalue())}


def fields_of(record, names):
    return {name: getattr(record, name) for name in names.split()}


def train(plugin, load=None, save=None):
    """Trains to step 4, and returns what it has seen. With `save`, it saves after each step from the second."""
    import deepspeed
    import torch

    if plugin:
        ds_gradfix.apply(**SETTINGS)
    torch.manual_seed(int(load is not None))
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    seen = {}
    if load:
        engine.load_checkpoint(load, "global_step2")
        seen["passed_at_load"] = list(ds_gradfix.last_audit(engine).passed) if plugin else []
    while engine.global_steps < 4:
        rows = torch.arange(8.0).view(2, 4).add(engine.global_steps + 9 * torch.distributed.get_rank()).sin()
        engine.backward((engine(rows) - 1).square().mean())
        engine.step()
        if save and engine.global_steps >= 2:
            engine.save_checkpoint(save)
    seen["weights"] = model.weight.flatten().tolist()
    if plugin:
        status = ds_gradfix.status(engine)
        seen.update(
            step=fields_of(ds_gradfix.last_step(engine), STEP_FIELDS),
            audit=fields_of(ds_gradfix.last_audit(engine), "step error findings passed not_judged"),
            layer_norms=fields_of(ds_gradfix.layer_norms(engine)["weight"], "gradient weight update"),
            status=status.to_dict(),
        )
        assert ds_gradfix.status().to_dict() == seen["status"] and "post-clip-norm" in status.table()
        assert "trainer-logs" in status.integrations and ds_gradfix.params_with_grad([]) == []
        ds_gradfix.unapply()
    return seen


def train_with_accelerate(journal, steps, load=None, save=None):
    """A loop without DeepSpeed. Without a `journal`, it runs without the plugin."""
    import accelerate
    import torch

    if journal:
        ds_gradfix.apply(journal=journal)
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    if load:
        accelerator.load_state(load)
    for _ in range(steps):
        accelerator.backward(model(torch.ones(1, 2)).sum())
        optimizer.step()
        optimizer.zero_grad()
    if save:
        accelerator.save_state(save)


def without_training():
    assert issubclass(ConfigError, ds_gradfix.GradfixError)
    misspelt = json.dumps({**CONFIG, "gradient_cliping": 1})
    return {
        "exports": dict.fromkeys(ds_gradfix.__all__),
        "read_config": fields_of(read_config(json.dumps(CONFIG)), "config notes"),
        "check": command("check", misspelt, "--deepspeed", "0.17.6", "--steps", "100"),
        "status": command("status"),
    }
