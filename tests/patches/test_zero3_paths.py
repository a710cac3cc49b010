"""Under ZeRO-3, ranks that part get an error in place of a hang, and ranks that stay together notice nothing."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import paths
import pytest
from helpers import CPU, free_port, on_ranks, run_command
from paths import EVERY_LAYER

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils import lockstep
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness import ranks as harness
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios.paths import route_more_tokens
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

GATHERED = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
SETTINGS = {
    "prefetched": {**GATHERED, "stage3_prefetch_bucket_size": 100},
    "on demand": {**GATHERED, "stage3_prefetch_bucket_size": 0},
    "persistent": {"stage3_param_persistence_threshold": 1000, "reduce_bucket_size": 1000},
}


@pytest.fixture
def errors_of(monkeypatch):
    monkeypatch.setattr(harness, "_GRACE_SECONDS", 30)  # It ends as soon as all ranks have failed.

    def errors_of(work, ranks=2):
        with pytest.raises(RanksFailed) as failure:
            run_ranks(lambda: switch_plugin({}) or work(), ranks=ranks)
        return [failure.value.errors[rank].strip().splitlines()[-1] for rank in range(ranks)]

    return errors_of


@pytest.mark.long
@pytest.mark.parametrize(
    ("setting", "start", "path", "words"),
    [
        ("prefetched", 0, (0, 1, 3, 4), "ran layers.2 where rank 1 ran layers.3"),
        ("prefetched", 7, (0, 1, 3, 4), "ran layers.2 where rank 1 ran layers.3"),
        ("on demand", 6, (1, 0, 2, 3, 4), "ran layers.0 where rank 1 ran layers.1"),
        ("on demand", 6, (0, 1, 2, 3), "ran layers.4 where rank 1 ran"),
        ("persistent", 7, (1, 2, 3, 4), "ran layers.0 where rank 1 ran layers.1"),
    ],
)
def test_both_ranks_learn_which_ran_which_module(setting, start, path, words, errors_of):
    case = Case(3, steps=6, accumulation=2, zero=SETTINGS[setting])
    errors = errors_of(lambda: paths.train(case, lambda batch, rank: path if rank and batch >= start else EVERY_LAYER))
    assert errors[0] == errors[1] and f"Rank 0 {words}" in errors[0] and "disable=zero3-paths" in errors[0]


def test_a_third_rank_hears_of_it_and_a_late_rank_is_waited_for(errors_of):
    def path_of(batch, rank):
        time.sleep(3 * lockstep.LISTENING_SECONDS * (batch == 4 and rank < 2))
        return EVERY_LAYER[batch == 4 and rank == 2 :]

    errors = errors_of(lambda: paths.train(Case(3, ranks=3, steps=6, zero=SETTINGS["prefetched"]), path_of), ranks=3)
    assert len(set(errors)) == 1 and "ran layers.0 where rank 2 ran layers.1" in errors[0]


@pytest.mark.parametrize("reentrant", [None, True])
def test_ranks_that_change_their_path_together_keep_their_bits_though_one_is_slow(reentrant):
    def path_of(batch, rank):
        time.sleep(10 * lockstep.LISTENING_SECONDS * (batch in (0, 5) and rank == 1))
        return EVERY_LAYER[batch % 4 == 1 :]

    def work(plugin):
        switch_plugin(plugin)
        lockstep.LISTENING_SECONDS = 0.05
        engine = paths.train(Case(3, steps=8, zero=SETTINGS["on demand"]), path_of, reentrant)
        return paths.weights_of(engine.module).tolist()

    assert on_ranks(work, {}) == on_ranks(work, {"disable": ["zero3-paths"]})


def test_ordinary_steps_and_evaluations_ask_nothing():
    def work():
        switch_plugin({})
        engine = paths.train(Case(3, steps=4, accumulation=3, zero=SETTINGS["prefetched"]), lambda *_: EVERY_LAYER)
        asked, ask = [], lockstep.Lockstep._ask
        lockstep.Lockstep._ask = lambda *arguments: asked.append(ask(*arguments))
        for batch in range(6):
            engine.backward(engine(paths.rows(engine, batch, 0), EVERY_LAYER)), engine.step()
        with torch.no_grad():
            engine(paths.rows(engine, 0, 0), EVERY_LAYER * 2)
        return len(asked), torch.distributed.distributed_c10d._get_default_store().num_keys() < 100

    assert run_ranks(work) == [(0, True)] * 2


@pytest.mark.skipif(within(installed_release(), "<0.15.4"), reason="a forward without gradients has its own collective")
def test_a_rank_that_only_keeps_the_others_company_is_not_accused():
    def work():
        switch_plugin({})
        lockstep.LISTENING_SECONDS = 0.05
        engine = paths.train(Case(3, steps=2, zero=SETTINGS["on demand"]), lambda *_: EVERY_LAYER)
        with torch.set_grad_enabled(engine.global_rank == 0):
            engine(paths.rows(engine, 0, 0), EVERY_LAYER[::-1])
        engine.backward(engine(paths.rows(engine, 0, 0), EVERY_LAYER)), engine.step()
        return engine.global_steps

    assert run_ranks(work) == [3, 3]


def test_both_ranks_learn_that_their_moe_capacities_differ(errors_of):
    errors = errors_of(lambda: route_more_tokens(Case()))
    assert errors[0] == errors[1] and "for 8 tokens in each expert on rank 0, and for 12 on rank 1" in errors[0]


ENDS_INSIDE_A_STEP = """
import importlib, time, torch, deepspeed, ds_gradfix
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # It takes 45 s to compile.
ds_gradfix.apply()
deepspeed.init_distributed("gloo")
probe.train(probe.build(Case(3, accumulation=2), probe.make_model((4,))), [1.0])
torch.distributed.barrier()
rank = probe.rank()
torch.distributed.destroy_process_group()
time.sleep(8 * rank)
"""


@pytest.mark.slow
@pytest.mark.skipif(within(installed_release(), "<0.20"), reason="the store is the same on every release")
def test_a_rank_that_outlives_the_host_of_the_store_ends_quietly():
    job = {**CPU, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def launch(rank):
        return run_command(sys.executable, "-c", ENDS_INSIDE_A_STEP, **job, RANK=rank, LOCAL_RANK=rank)

    with ThreadPoolExecutor() as pool:
        for done in pool.map(launch, "01"):
            assert done.returncode == 0 and "TCPStore" not in done.stderr, done.stderr
