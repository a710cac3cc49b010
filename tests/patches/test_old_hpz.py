"""Up to 0.13.1, no step renews hpZ's copy of the weights. On 0.12, stock cannot build hpZ with our torch."""

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import SCENARIOS
from ds_gradfix.versions import within

pytestmark = pytest.mark.skipif(not within(installed_release(), ">=0.13.0,<=0.13.1"), reason="only these have it")
HPZ = Case(stage=3, zero={"zero_hpz_partition_size": 2})


def layers(count):
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=HPZ.deepspeed_config(), dtype=torch.float32):
        return [torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)) for _ in range(count)]


def test_stock_is_wrong_and_the_patched_run_is_right():
    (scenario,) = (each for each in SCENARIOS if each.patch == "hpz-old-weights")
    assert (scenario.run(None).verdict, scenario.run({}).verdict) == ("wrong", "right")


def test_a_model_that_was_built_before_apply_stops_the_run():
    def work():
        (model,) = layers(1)
        ds_gradfix.apply()
        with pytest.raises(ds_gradfix.GradfixError, match="set disable=hpz-old-weights") as raised:
            probe.build(HPZ, model)
        return str(raised.value)

    assert "Call ds_gradfix.apply() before the model is built" in on_ranks(work)


def test_a_reference_model_of_the_same_block_computes_with_what_is_written_to_it():
    def work():
        import deepspeed

        ds_gradfix.apply()
        model, reference = layers(2)
        probe.build(HPZ, model)
        engine, *_ = deepspeed.initialize(model=reference, config=HPZ.deepspeed_config())
        with torch.no_grad():
            with deepspeed.zero.GatheredParameters([*model.parameters(), *reference.parameters()], modifier_rank=0):
                reference[0].weight.copy_(torch.eye(8))
            return engine(torch.ones(8)).tolist()

    assert on_ranks(work) == [1.0] * 8
