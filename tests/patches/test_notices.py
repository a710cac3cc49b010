"""A notice or a stop names the runs that meet its defect, and no others."""

import json

import pytest
from helpers import all_warnings

from ds_gradfix.cli import main
from ds_gradfix.configs import LoadedConfig
from ds_gradfix.configs.report import check_config
from ds_gradfix.settings import Settings
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import OBSERVED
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

    assert ["warmup_max_lr" in text for text in all_warnings(work, settings=OBSERVED)] == [True] * count


@pytest.mark.parametrize(("stage", "count"), [(0, 0), (2, 1)])
def test_adafactor_is_named_only_where_it_gets_shards(stage, count):
    def work():
        model = probe.make_model((4, 4))
        probe.build(Case(stage=stage), model, torch.optim.Adafactor(model.parameters()))

    assert ["(flat-shards)" in text for text in all_warnings(work, settings=OBSERVED)] == [True] * count


@pytest.mark.parametrize(
    ("recipe", "names"),
    [
        ({"lr_scheduler_type": "cosine"}, {"trainer-scheduler"}),
        ({"lr_scheduler": "cosine", "optimizer": "adafactor"}, {"trainer-scheduler", "trainer-optimizer"}),
        ({"lr_scheduler_type": "constant_with_warmup", "optim": "paged_adamw_8bit"}, set()),
        ({"lr_scheduler_type": "linear"}, set()),
    ],
)
def test_check_predicts_the_stop_of_a_recipe_whose_setting_the_config_replaces(recipe, names, tmp_path, capsys):
    sections = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}, "optimizer": {"type": "AdamW"}}
    (path := tmp_path / "recipe.json").write_text(json.dumps({**recipe, "deepspeed": {**ZERO2, **sections}}))
    assert main(["check", str(path), "--deepspeed", "0.20.4", "--json"]) == bool(names)
    defects = json.loads(capsys.readouterr().out)["defects"]
    assert {each["name"] for each in defects if each["stops"] and each["outlook"] == "will"} == names
