"""An integration shows in status(), can be disabled, and honours strict."""

from argparse import Namespace

import pytest
from helpers import build, on_ranks

import ds_gradfix
from ds_gradfix.integrations import INTEGRATION_NAMES
from ds_gradfix.patches import PATCH_NAMES
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.replay.case import Case

FSDP = "fairscale.nn.data_parallel.fully_sharded_data_parallel"


def states(**settings):
    ds_gradfix.apply(**settings)
    return {name: each["state"] for name, each in ds_gradfix.status().to_dict()["integrations"].items()}


def test_status_lists_each_with_its_state():
    def work():
        before = states(disable="trainer-logs")
        __import__(FSDP)
        return before, states(), states(disable="frozen-params"), ds_gradfix.status().table()

    before, after, without_its_patch, table = on_ranks(work, ranks=1)
    assert tuple(before) == INTEGRATION_NAMES and not set(INTEGRATION_NAMES) & set(PATCH_NAMES)
    assert before["trainer-logs"] == "disabled" and "needs frozen-params, which is disabled" in table
    assert [each["fairscale-fsdp"] for each in (before, after, without_its_patch)] == ["pending", "active", "disabled"]


@pytest.mark.parametrize(("disable", "limit"), [((), "auto"), (["trainer-clip-limit"], None), (PATCH_NAMES, None)])
def test_trainers_clip_limit_is_handed_on_unless_that_or_every_patch_is_disabled(disable, limit):
    def work():
        from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

        HfTrainerDeepSpeedConfig.trainer_config_process = lambda config, args: config.config.get("gradient_clipping")
        ds_gradfix.apply(disable=disable)
        return HfTrainerDeepSpeedConfig({}).trainer_config_process(Namespace(max_grad_norm=0.5))

    assert on_ranks(work, ranks=1) == limit


def break_fairscale():
    from importlib import import_module

    del import_module(FSDP).FullyShardedDataParallel.params_with_grad  # A later version might lack it.


def test_a_library_that_cannot_be_hooked_is_named_and_strict_refuses_to_go_on():
    def work():
        break_fairscale()
        with captured_messages() as warnings:
            assert states()["fairscale-fsdp"] == "unsupported"
        build(Case())
        with pytest.raises(ds_gradfix.GradfixError, match=r"set disable=fairscale-fsdp.*strict is on"):
            ds_gradfix.apply(strict=True)
        with pytest.raises(ds_gradfix.GradfixError, match="Could not hook into fairscale"):
            build(Case())
        ds_gradfix.apply(disable="fairscale-fsdp")
        build(Case())
        return warnings

    (warning,) = on_ranks(work, ranks=1)
    assert "so fairscale-fsdp is off" in warning
