"""These tests lower the limit of 2^31 elements. test_gpu.py tests the real one."""

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.patches import large_partition
from ds_gradfix.verify.harness.ranks import RanksFailed
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

CASE = Case(stage=2, fused=True)


def sizes_and_weights(case, limit, frozen=False, hooked=False):
    import torch

    class FusedAdam(torch.optim.AdamW):
        __module__ = "deepspeed.ops.adam"  # It gets the patch because of its name.

    large_partition.TOO_LARGE, large_partition.PIECE = limit, 512
    ds_gradfix.apply(enable=["large-partition"], strict=True)
    model, sizes = probe.make_model((1500,), (3000,), (700,)), set()
    optimizer = FusedAdam(model.parameters(), 0.1)
    engine = probe.build(case, model, optimizer)
    start_group = optimizer._init_group
    optimizer._init_group = lambda group, *rest: sizes.update(map(len, group["params"])) or start_group(group, *rest)
    if hooked:
        optimizer.register_step_pre_hook(lambda *arguments: None)
    for step in range(3):
        model.layers[0].weight.requires_grad_(not (frozen and step == 1))
        probe.train(engine, [torch.linspace(-1, step, len(each.weight)) for each in model.layers])
    return max(sizes), probe.read(engine).tolist(), len(optimizer.state)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_pieces_give_the_bits_of_the_whole(frozen):
    whole, pieces = (on_ranks(sizes_and_weights, CASE, limit, frozen) for limit in (2**31, 1000))
    assert whole[0] == 2600 and pieces[0] < 1000
    assert pieces[1:] == whole[1:]


def test_an_optimizer_that_cannot_be_cut_up_is_refused():
    with pytest.raises(RanksFailed, match=r"cannot step a tensor of 2\^31 elements"):
        on_ranks(sizes_and_weights, CASE, 1000, False, True)
