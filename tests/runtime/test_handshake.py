"""The start-up handshake stops a job whose ranks do not run the plugin alike, and no other."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import CPU, build, free_port, run_command, train

import ds_gradfix
from ds_gradfix.runtime import handshake
from ds_gradfix.verify.harness.ranks import RanksFailed, RanksHung, run_ranks
from ds_gradfix.verify.replay.case import Case


def failure_of(case, settings_by_rank):
    def work():
        handshake.PATIENCE_SECONDS = handshake.PATIENCE_BEFORE_COMPARING_SECONDS = 0.5
        settings = settings_by_rank[int(os.environ["RANK"])]
        if settings is not None:
            ds_gradfix.apply(**settings)
        train(case)

    with pytest.raises(RanksFailed) as failure:
        run_ranks(work, ranks=case.ranks, seconds=30)
    assert not isinstance(failure.value, RanksHung)
    return next(iter(failure.value.errors.values()))


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_without_the_plugin_is_named(absent):
    settings = [None if rank == absent else {} for rank in range(3)]
    assert f"not active on rank {absent}." in failure_of(Case(stage=2, ranks=3), settings)


def test_a_pipeline_stage_without_the_plugin_is_named():
    assert "not active on rank 1." in failure_of(Case(pipeline=2), [{}, None])


def test_a_rank_with_other_settings_is_named_with_the_setting():
    text = failure_of(Case(stage=3, ranks=3), [{}, {"audit_every": 5}, {}])
    assert "audit_every is 5 on rank 1, but 1000 on rank 0." in text


def test_a_rank_that_arrives_late_is_waited_for():
    def work():
        handshake.PATIENCE_SECONDS = 0.5
        time.sleep(1.5 * int(os.environ["RANK"]))
        ds_gradfix.apply()
        return ds_gradfix.last_step(build(Case(stage=2)).engine)

    assert run_ranks(work) == [None, None]


def test_a_rank_that_signs_in_late_is_waited_for_at_the_first_step():
    """That can happen where building an engine makes no collective."""

    def work():
        handshake.PATIENCE_SECONDS = 0.3
        at_build = handshake.Handshake.at_build
        handshake.Handshake.at_build = lambda self: time.sleep(1.5 * int(os.environ["RANK"])) or at_build(self)
        ds_gradfix.apply()
        return train(Case(stage=2)).engine.global_steps

    assert run_ranks(work) == [3, 3]


@pytest.mark.parametrize("rank_1", ["is late", "builds none"])
def test_a_reference_model_that_is_built_first_takes_no_part_in_the_handshake(rank_1):
    def work():
        import deepspeed
        import torch

        handshake.PATIENCE_SECONDS = 0.3
        ds_gradfix.apply()
        config = Case(stage=3).deepspeed_config()
        with deepspeed.zero.Init(config_dict_or_path=config):
            reference = torch.nn.Linear(3, 3)
        deepspeed.utils.groups._clone_world_group()  # NCCL makes this group lazily, so no rank waits for it there.
        time.sleep(1.5 * int(os.environ["RANK"]))
        if rank_1 == "is late" or os.environ["RANK"] == "0":
            deepspeed.initialize(model=reference, config=config)
        return train(Case(stage=3)).engine.global_steps

    assert run_ranks(work) == [3, 3]


def test_an_engine_on_some_ranks_only_counts_its_own():
    def work():
        import deepspeed
        import torch

        from ds_gradfix.utils.lazy import dist

        pair, alone = dist.new_group([0, 1]), [dist.new_group([rank]) for rank in range(3)]
        rank = dist.get_rank()
        if rank == 2:
            return 0  # This is a rollout worker, without the plugin.

        class Groups:
            def __getattr__(self, name):
                if not name.startswith(("get_data_parallel", "get_model_parallel")):
                    raise AttributeError(name)
                group = pair if "data" in name else alone[rank]
                values = {"group": group, "rank": dist.get_rank(group), "size": dist.get_world_size(group)}
                return lambda: values[name.rpartition("_")[2]]

        handshake.PATIENCE_SECONDS = 0.3
        ds_gradfix.apply()
        model = torch.nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, mpu=Groups(), config=Case().deepspeed_config()
        )
        engine.backward(engine(torch.ones(3)).sum())
        engine.step()
        return engine.global_steps

    assert run_ranks(work, ranks=3) == [1, 1, 0]


def test_settings_may_change_between_two_engines():
    def work():
        for every in (5, 7):
            ds_gradfix.apply(audit_every=every)
            engine = train(Case(stage=2)).engine
        return engine.global_steps

    assert run_ranks(work) == [3, 3]


@pytest.mark.slow
def test_a_restart_under_two_torchrun_agents(tmp_path):
    """An agent counts a restart only if its own worker has failed, so the two hosts' counts differ."""
    options = "--nnodes 2 --nproc_per_node 1 --max_restarts 1 --monitor_interval 0.2 --local_addr 127.0.0.1 "
    options += f"--rdzv_backend c10d --rdzv_id job --rdzv_endpoint 127.0.0.1:{free_port()} --rdzv_conf"

    def agent(host):
        command = [
            "torchrun",
            *options.split(),
            f"is_host={int(host == 'first')}",
            Path(__file__).with_name("restarted_script.py"),
        ]
        # Each attempt gets a store of its own: gloo cannot connect twice through one.
        variables = {**CPU, "LOCAL_SIZE": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return run_command(*command, seconds=180, cwd=tmp_path, DS_GRADFIX="1", HOST_NAME=host, **variables)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(agent, ["first", "second"])
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert (
        "first took 1 step after 0 restarts" in first.stdout and "second took 1 step after 1 restarts" in second.stdout
    )
    assert (first.stderr + second.stderr).count("(post-clip-norm)") == 2


def test_the_launcher_reports_a_hang_with_each_stack():
    def work():
        time.sleep(60)

    with pytest.raises(RanksHung, match=r"(?s)rank 0.*in work.*rank 1.*in work"):
        run_ranks(work, seconds=1)
