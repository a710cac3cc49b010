"""With use_multi_rank_bucket_allreduce off, a model with two MoE layers must train as it does with the option on."""

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.ranks import from_all_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = [
    pytest.mark.any_release,
    pytest.mark.long,
    pytest.mark.skipif(not within(installed_release(), ">=0.12.4"), reason="the option is missing"),
]


def trained_weights(multi_rank, disable):
    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    def mixture(width):
        expert = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, 8))
        return MoE(8, expert, num_experts=2, ep_size=2, min_capacity=16, use_rts=False)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
            # With equal widths, each replica would own one whole layer, which travels alone and is right on stock.
            self.mixtures = torch.nn.ModuleList([mixture(4), mixture(16)])

        def forward(self, x):
            for dense, layer in zip(self.dense, self.mixtures):
                x = layer(dense(x))[0]
            return self.dense[-1](x)

    ds_gradfix.apply(disable=disable)
    torch._dynamo.config.disable = True  # Newer releases compile the router, which takes longer than the test.
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(split({"params": list(model.parameters()), "name": "all"}), lr=0.5)
    zero = {"use_multi_rank_bucket_allreduce": multi_rank, "reduce_bucket_size": 5000}
    config = Case(stage=2, ranks=4, zero=zero).deepspeed_config()
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(torch.distributed.get_rank())
    for batch in torch.randn(2, 16, 8):
        engine.backward((engine(batch) - batch).square().mean())
        engine.step()
    return from_all_ranks(torch.cat([param.detach().flatten() for param in model.parameters()]).tolist())


def test_two_moe_layers_train_alike_with_the_option_on_and_off():
    def weights(multi_rank, disable=()):
        return torch.tensor(on_ranks(trained_weights, multi_rank, disable, ranks=4))

    expected = weights(True)
    for off in (False, "false"):
        assert (weights(off) - expected).abs().max() < 1e-6
    if within(installed_release(), "<=0.19.7"):
        assert (weights(False, disable=["moe-owner"]) - expected).abs().max() > 1e-4
