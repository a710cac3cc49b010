"""Ranks that use different experts, beyond the scenarios."""

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.verify.harness.plugin import AUDITED
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.trial import run_trial

pytestmark = pytest.mark.any_release


@pytest.mark.parametrize(
    "case",
    [
        Case(stage=2, routed=True, offload=True, accumulation=3),
        Case(stage=2, routed=True, ranks=3, groups=2, optimizer="adam", zero={"overlap_comm": True}),
        Case(stage=2, routed=True, zero={"contiguous_gradients": False}, loss="twice"),
        Case(stage=1, routed=True, groups=2),
        Case(stage=1, routed=True, accumulation=3, zero={"overlap_comm": True}),
        Case(stage=2, routed=True, frozen_later=("routed",)),
    ],
    ids=repr,
)
def test_the_update_is_plain_pytorchs(case):
    outcome = run_trial(case, AUDITED)
    assert (outcome.problems, outcome.warnings) == ([], []), outcome.traceback
    # Under ZeRO-1, a rank's three micro-batches together may have used every expert.
    assert outcome.acted["routed-experts"] > 0 or case.stage == 1


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_model_that_calls_every_expert_in_its_own_order_keeps_its_bits(reentrant):
    def work(patched):
        import deepspeed
        import torch
        from torch.utils.checkpoint import checkpoint

        class Mixture(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.stem = torch.nn.Linear(3, 3)
                self.experts = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(3))

            def call(self, index, x):
                expert = self.experts[index]
                return expert(x) if reentrant is None else checkpoint(expert, x, use_reentrant=reentrant)

            def forward(self, x):
                x = self.stem(x)
                return sum(self.call(index, x).square().mean() for index in (1, 2, 0))

        if patched:
            ds_gradfix.apply()
        torch.manual_seed(0)
        model = Mixture()
        config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
        config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 20}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config
        )
        for step in range(2):
            engine.backward(engine(torch.ones(2, 3) * (step + engine.global_rank + 1)))
            engine.step()
        return [param.tolist() for param in model.parameters()]

    assert on_ranks(work, True) == on_ranks(work, False)
