"""ZeRO-1 reduces only at the boundary, so ranks may take different numbers of micro-batches for one step."""

import pytest
from helpers import build

from ds_gradfix.verify.harness.plugin import PATCHED, switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case

pytestmark = pytest.mark.any_release


def test_a_layer_that_no_rank_uses_does_not_desync_the_ranks():
    def work(plugin):
        switch_plugin(plugin)
        trainee = build(Case(stage=1, zero={"overlap_comm": True}))
        engine, trainee.model.optional.active = trainee.engine, False
        for step in range(2):
            for micro in reversed(range(1 + trainee.replica)):
                engine.set_gradient_accumulation_boundary(micro == 0)
                engine.backward(engine(*trainee.batch(step, micro)))
            engine.step()
        return trainee.model.head.weight.tolist()

    assert run_ranks(work, PATCHED, seconds=20) == run_ranks(work, None, seconds=20)
