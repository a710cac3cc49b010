"""An engine for the tests of what a script does between its calls."""

from dataclasses import replace

import torch

from ds_gradfix.verify.harness.plugin import AUDITED, switch_plugin
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import FAMILIES

CASES = {name: replace(case, ranks=2) for name, case in FAMILIES.items() if name not in ("pipeline", "fused")}
CASES["zero1-wide"] = Case(1, "fp16", accumulation_dtype="fp32")
CASES["zero2-wide-offload"] = Case(2, "bf16", accumulation_dtype="fp32", offload=True)


def start(case, plugin=AUDITED):
    """Returns the engine, and the objects on which a script can call zero_grad()."""
    switch_plugin(plugin)
    model = probe.make_model((4,), (4,))
    engine = probe.build(case, model, optimizer := torch.optim.SGD(model.parameters(), 1))
    around = torch.nn.Sequential(model)  # Fabric and torch.compile give the script such a module.
    return engine, [engine, model, optimizer, around, *[engine.optimizer] * hasattr(engine.optimizer, "zero_grad")]


def update_of(engine):
    return (-probe.read(engine))[::4].tolist()
