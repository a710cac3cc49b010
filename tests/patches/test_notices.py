"""A notice warns the runs that meet its defect, and no others."""

import pytest
from helpers import all_warnings

from ds_gradfix.configs import LoadedConfig
from ds_gradfix.configs.report import check_config
from ds_gradfix.settings import Settings
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

DECAY = {"type": "WarmupDecayLR", "params": {"total_num_steps": 10}}
ZERO2 = {"zero_optimization": {"stage": 2}, "gradient_clipping": 1}


def failing(config, release):
    report = check_config(LoadedConfig("config", {"train_batch_size": 8, **config}, ()), release, Settings())
    return {each.name for each in report.defects if each.fails}


@pytest.mark.parametrize(
    ("config", "release", "names"),
    [
        ({"scheduler": DECAY}, "0.20.3", {"default-max-rate"}),
        ({"scheduler": DECAY, "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}, "0.20.3", set()),
        ({"scheduler": {**DECAY, "params": {"warmup_max_lr": "auto"}}}, "0.20.3", set()),
        ({"scheduler": {"type": "WarmupLR"}}, "0.17.1", {"default-max-rate"}),
        ({"scheduler": {"type": "WarmupLR"}}, "0.17.2", set()),
        ({"optimizer": {"type": "Lamb"}}, "0.20.3", {"flat-shards"}),
        ({"optimizer": {"type": "Muon"}}, "0.18.9", set()),
    ],
)
def test_check_names_what_the_config_shows(config, release, names):
    assert failing({**ZERO2, **config}, release) == names


@pytest.mark.parametrize(("lr", "count"), [(1e-3, 0), (1e-5, 1)])
def test_the_default_peak_is_named_only_if_it_is_not_the_optimizers(lr, count):
    def work():
        model = probe.make_model((4,))
        probe.build(Case(config={"scheduler": DECAY}), model, torch.optim.SGD(model.parameters(), lr))

    assert ["warmup_max_lr" in text for text in all_warnings(work)] == [True] * count


@pytest.mark.parametrize(("stage", "count"), [(0, 0), (2, 1)])
def test_adafactor_is_named_only_where_it_gets_shards(stage, count):
    def work():
        model = probe.make_model((4, 4))
        probe.build(Case(stage=stage), model, torch.optim.Adafactor(model.parameters()))

    assert ["(flat-shards)" in text for text in all_warnings(work)] == [True] * count
