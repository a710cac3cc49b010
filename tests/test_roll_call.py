import os

import pytest
from helpers import build, train

import ds_gradfix
from ds_gradfix.runtime import roll_call
from ds_gradfix.verify.case import Case
from ds_gradfix.verify.ranks import RanksFailed, RanksHung, run_ranks


def failure_of(case, settings_by_rank):
    def work():
        roll_call.PATIENCE_SECONDS = 0.5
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
        import time

        roll_call.PATIENCE_SECONDS = 0.5
        time.sleep(1.5 * int(os.environ["RANK"]))
        ds_gradfix.apply()
        return ds_gradfix.last_step(build(Case(stage=2)).engine)

    assert run_ranks(work) == [None, None]


def test_the_launcher_reports_a_hang_with_each_stack():
    def work():
        import time

        time.sleep(60)

    with pytest.raises(RanksHung, match=r"(?s)rank 0.*in work.*rank 1.*in work"):
        run_ranks(work, seconds=1)
