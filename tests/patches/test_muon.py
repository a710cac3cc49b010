"""Muon's repair gives stock's bits where stock is right, and its checkpoints load with and without the plugin."""

from dataclasses import replace

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import muon, probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.closed_form import WHOLE_GRADIENTS
from ds_gradfix.versions import within

RELEASE = installed_release()
pytestmark = [
    pytest.mark.any_release,
    pytest.mark.skipif(not within(RELEASE, muon.HAS_MUON), reason="Muon came with 0.17.6"),
]
FORCED = {"enable": ["muon-momentum"]}
# On three ranks, one has no part of the vector, and the first releases with Muon crash on that.
RANKS = 3 if within(RELEASE, muon.HAS_MUON_UNDER_ZERO3) else 2
HEALTHY = {"zero2": Case(stage=2, ranks=RANKS, zero=WHOLE_GRADIENTS, config=muon.CONFIG)}
if within(RELEASE, muon.HAS_MUON_UNDER_ZERO3):
    HEALTHY["zero3"] = replace(HEALTHY["zero2"], stage=3)


def weights_after(case, plugins, resume_at=None):
    torch._dynamo.config.disable = True
    switch_plugin(plugins[0])
    muon.train(case, engine := probe.build(case, probe.make_model(*muon.SHAPES)), range(resume_at or case.steps))
    if resume_at:
        engine.save_checkpoint(str(scratch_folder()))
        switch_plugin(plugins[1])
        (engine := probe.build(case, probe.make_model(*muon.SHAPES))).load_checkpoint(str(scratch_folder()))
        muon.train(case, engine, range(resume_at, case.steps))
    return probe.read(engine).tolist()


@pytest.mark.parametrize("name", HEALTHY)
def test_a_right_run_keeps_its_bits_and_its_checkpoints_load_both_ways(name):
    def work():
        if name == "zero3" and within(RELEASE, "<0.20"):
            # Stock gathers different matrices in one call there, which gloo can do only if their shapes agree.
            muon.SHAPES = tuple(shape if len(shape) == 1 else muon.SHAPES[0] for shape in muon.SHAPES)
        runs = [([None],), ([FORCED],), ([None, FORCED], 2), ([FORCED, None], 2)]
        return [weights_after(HEALTHY[name], *run) for run in runs]

    stock, *others = on_ranks(work, ranks=RANKS)
    assert others == [stock] * 3


@pytest.mark.parametrize("changes", [{}, {"offload": True}, {"stage": 0, "precision": "fp16"}], ids=str)
def test_a_resume_is_exact(changes):
    case = replace(HEALTHY["zero2"], **{"ranks": 2, "precision": "bf16", "clip": 1.0, **changes})
    unbroken, resumed = on_ranks(lambda: (weights_after(case, [{}]), weights_after(case, [{}, {}], 2)))
    assert resumed == unbroken


def test_the_norm_is_the_gradients_and_the_audit_judges_it():
    case = replace(HEALTHY["zero2"], ranks=2, steps=1, clip=0.1)

    def work():
        ds_gradfix.apply()
        engine = muon.measure(case)[0]
        pairs = zip(*(muon.gradients(case, 0, 0, rank) for rank in range(2)))
        wanted = float(torch.cat([(one + other).flatten() / 2 for one, other in pairs]).norm())
        return ds_gradfix.last_step(engine).grad_norm_pre_clip, wanted, ds_gradfix.last_audit(engine)

    norm, wanted, audit = on_ranks(work)
    assert norm == pytest.approx(wanted, rel=1e-4) and "gradient" in audit.passed and not audit.findings


def test_another_muon_is_left_alone():
    def work(plugin):
        switch_plugin(plugin)
        model = probe.make_model((4, 4))
        probe.train(engine := probe.build(Case(), model, torch.optim.Muon(model.parameters())), [torch.eye(4)])
        return probe.read(engine).tolist()

    assert on_ranks(work, FORCED) == on_ranks(work, None)


def test_a_frozen_matrix_does_not_move():
    def work():
        ds_gradfix.apply()
        case = replace(HEALTHY["zero2"], ranks=2, clip=1.0, steps=1)
        engine = muon.measure(case)[0]
        before = probe.read(engine)
        engine.module.layers[0].weight.requires_grad_(False)
        muon.train(case, engine, range(1, 2))
        return (probe.read(engine) != before).split([144, 173])

    frozen, others = on_ranks(work)
    # Where Newton-Schulz runs in bf16, one element of an update rounds to exactly 0.
    assert not frozen.any() and int((~others).sum()) <= within(RELEASE, "<0.20")
