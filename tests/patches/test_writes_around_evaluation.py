"""Writes to ZeRO-3's weights before and after an evaluation, which may leave them gathered."""

import pytest
import torch
from helpers import on_ranks
from initialisers import IDS, TABLE, differing, engine_for, is_close, make_net, plain_step, rank, step, with_zero
from torch import nn

import ds_gradfix
from ds_gradfix.errors import GradfixError
from ds_gradfix.verify.harness.plugin import captured_messages


@pytest.mark.parametrize("reuse", [0, 10**9])
def test_writes_around_an_evaluation(reuse):
    """With a long reuse distance, an evaluation leaves the weights gathered."""

    def halve(net):
        net.layer.weight.data.mul_(0.5)

    def double(net):
        net.layer.weight.data.mul_(2)

    def restart(net):
        nn.init.constant_(net.table.weight, 0.25)

    def work():
        ds_gradfix.apply(audit_every=1)
        config = with_zero(stage3_max_reuse_distance=reuse)
        engine, plain = engine_for(make_net(config=config), config), make_net(False)
        with captured_messages() as warnings:
            for before, after in ((halve, double), (None, None), (None, restart), (halve, double), (restart, halve)):
                for net, model in ((engine.module, engine), (plain, plain)):
                    with torch.no_grad():
                        before and before(net), model(IDS), model(IDS), after and after(net)
                step(engine), plain_step(plain)
            engine(IDS)
        return differing(engine.module, plain, is_close), warnings, "data" in vars(nn.Parameter)

    assert on_ranks(work) == ([], [], False)


def test_a_swap_after_an_evaluation_is_undone_in_any_way():
    def by_data(weight, backup):
        weight.data.copy_(backup)

    def by_foreach(weight, backup):
        torch._foreach_copy_([weight], [backup])

    def work():
        ds_gradfix.apply()
        engine, plain = engine_for(make_net()), make_net(False)
        weight = engine.module.layer.weight
        for undo, is_alone in ((by_data, False), (by_data, False), (by_foreach, False), (by_data, True)):
            step(engine), plain_step(plain)
            with torch.no_grad():
                engine(IDS)
                if not (is_alone and rank()):
                    backup = weight.detach().clone()
                    weight.copy_(TABLE)
                    with torch.enable_grad():
                        is_alone or (engine.eval(), engine(IDS), engine.train())
                    undo(weight, backup)
        step(engine), plain_step(plain)
        return differing(engine.module, plain, is_close)

    assert on_ranks(work) == []


def test_a_swap_with_an_empty_backup_is_undone_or_stops_the_run():
    def swap(put):
        backup = (weight := engine.module.layer.weight).data.clone()
        with torch.no_grad():
            put(weight, TABLE.clone()), engine(IDS), put(weight, backup)

    def work():
        nonlocal engine
        ds_gradfix.apply()
        config = with_zero(stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=0)
        engine, plain = engine_for(make_net(config=config), config), make_net(False)
        for _ in range(2):
            swap(lambda weight, new: setattr(weight, "data", new))
            step(engine), plain_step(plain)
        assert differing(engine.module, plain, is_close) == []
        step(engine), swap(lambda weight, new: weight.data.copy_(new))
        with pytest.raises(GradfixError, match="which read as empty"):
            step(engine)

    engine = None
    on_ranks(work)
