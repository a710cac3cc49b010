"""Stops whose cause only a run shows. The callbacks' own are tested with them."""

import pytest
from helpers import stop_of

import ds_gradfix
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case


def test_an_engine_that_was_built_before_apply_takes_no_step_even_if_the_script_goes_on():
    def work():
        ds_gradfix.unapply()
        engine = probe.build(Case(), probe.make_model((2,)))
        ds_gradfix.apply()
        with pytest.raises(ds_gradfix.GradfixError):
            probe.train(engine, [1.0])
        try:
            probe.train(engine, [1.0])
        finally:
            assert not probe.read(engine).any()

    assert "built before ds_gradfix.apply()" in stop_of(work, "late-apply")


def train_stages(case, groups_of_stage):
    from deepspeed.pipe import PipelineModule

    layers = [torch.nn.Linear(4, 4) for _ in range(2)]
    model = PipelineModule(layers, 2, loss_fn=lambda output, _: output.float().sum(), partition_method="uniform")
    params = list(model.parameters())
    groups = [
        {"params": params[index :: groups_of_stage[model.stage_id]]} for index in range(groups_of_stage[model.stage_id])
    ]
    engine = probe.build(case, model, torch.optim.SGD(groups, 0.1))
    engine.train_batch(iter([(torch.ones(1, 4, dtype=params[0].dtype), torch.ones(1))]))


@pytest.mark.any_release
def test_stages_with_different_numbers_of_groups_stop_where_stock_hangs():
    def work(plugin, groups):
        switch_plugin(plugin)
        train_stages(Case(stage=1), groups)

    run_ranks(work, {}, (2, 2))
    assert "from 1 to 2 parameter groups" in stop_of(lambda: work({}, (1, 2)), "uneven-groups")
    with pytest.raises(RanksFailed):
        run_ranks(work, None, (1, 2), seconds=4)
