"""check predicts the crashes that common recipes meet, and calls only a repair a repair."""

import json

import pytest

from ds_gradfix.cli import main
from ds_gradfix.configs import read_config
from ds_gradfix.patches.patch import ONLY_EXPLAINED
from ds_gradfix.plan import plan
from ds_gradfix.run_info import Family, Framework, Recipe, Run
from ds_gradfix.runtime.announcing import describe_changes
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.settings import Settings
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.versions import LibraryVersions

ZERO3 = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, "gradient_accumulation_steps": "auto"}
COMMON = {"deepspeed": ZERO3, "gradient_accumulation_steps": 1}
FACTORY = {**COMMON, "model_name_or_path": "m", "stage": "sft"}
SWIFT, AXOLOTL, TRL = ({**COMMON, key: "m"} for key in ("model", "base_model", "model_name_or_path"))
ON, OPTIONS = {"gradient_checkpointing": True}, "gradient_checkpointing_kwargs"
NON_REENTRANT = {**ON, OPTIONS: {"use_reentrant": False}}
LORA = {**TRL, "use_peft": True}
ACCUMULATING = {**TRL, "gradient_accumulation_steps": 4}


@pytest.mark.parametrize(
    ("recipe", "lora", "non_reentrant"),
    [
        (FACTORY, True, False),
        ({**FACTORY, "finetuning_type": "full", "use_reentrant_gc": False}, False, True),
        ({**FACTORY, "use_reentrant_gc": False, "disable_gradient_checkpointing": True}, True, False),
        ({**FACTORY, "use_reentrant_gc": False, "use_unsloth_gc": True}, True, False),
        (SWIFT, None, None),
        ({**SWIFT, "tuner_type": "full", "gradient_checkpointing": False}, False, False),
        ({**SWIFT, "train_type": "lora", **ON, OPTIONS: '{"use_reentrant": false}'}, True, True),
        ({**AXOLOTL, "adapter": None}, False, False),
        ({**AXOLOTL, "adapter": "qlora", **NON_REENTRANT}, True, True),
        ({**AXOLOTL, "adapter": "lora", **NON_REENTRANT, "gradient_checkpointing": "offload"}, True, None),
        ({**LORA, **ON, OPTIONS: {"use_reentrant": True}}, True, False),
        ({**TRL, "adapter": ["lora"], **ON, OPTIONS: "{"}, None, None),
        ({**AXOLOTL, "adapter": "LoRA"}, None, False),
    ],
)
def test_it_reads_each_frameworks_keys(recipe, lora, non_reentrant):
    assert read_config(json.dumps(recipe)).model_facts == Recipe(lora, non_reentrant)


@pytest.fixture
def check(capsys):
    def check(config, versions, *options):
        release, transformers, accelerate = versions.split()
        libraries = ["--transformers", transformers, "--accelerate", accelerate]
        main(["check", json.dumps(config), "--deepspeed", release, *libraries, *options])
        return " ".join(capsys.readouterr().out.split())

    return check


def defect_in(report, name):
    return next((each for each in json.loads(report)["defects"] if each["name"] == name), {"outlook": None})


@pytest.mark.parametrize(
    ("name", "config", "versions", "outlook"),
    [
        ("frozen-recompute", {**LORA, **NON_REENTRANT}, "0.19.1 5.9.0 1.13.0", "will"),
        ("frozen-recompute", {**LORA, **ON}, "0.19.1 5.9.0 1.13.0", "depends"),
        ("frozen-recompute", {**TRL, **NON_REENTRANT}, "0.19.1 5.9.0 1.13.0", "could"),
        ("frozen-recompute", FACTORY, "0.19.1 5.9.0 1.13.0", "could"),
        ("frozen-recompute", {**LORA, **NON_REENTRANT}, "0.19.3 5.9.0 1.13.0", None),
        ("empty-group", FACTORY, "0.18.4 5.0.0 1.12.0", "depends"),
        ("empty-group", FACTORY, "0.18.6 5.2.0 1.12.0", "could"),
        ("empty-group", TRL, "0.18.4 5.0.0 1.12.0", "could"),
        ("gather-dtypes", FACTORY, "0.19.2 5.14.1 1.14.0", "depends"),
        ("gather-dtypes", FACTORY, "0.19.1 5.14.1 1.14.0", "could"),
        ("forwarding-wrappers", FACTORY, "0.18.4 5.0.0 1.12.0", "depends"),
        ("forwarding-wrappers", FACTORY, "0.16.4 4.49.0 1.4.0", "could"),
        ("no-sync", ACCUMULATING, "0.16.1 4.47.0 1.2.1", "will"),
        ("no-sync", ACCUMULATING, "0.16.1 4.47.1 1.2.1", "could"),
        ("no-sync", ACCUMULATING, "0.16.1 4.47.0 1.8.1", "could"),
        ("no-sync", TRL, "0.16.1 4.47.0 1.2.1", "could"),
        ("no-sync", ZERO3, "0.16.9 4.52.4 1.7.0", "depends"),
    ],
)
def test_it_is_as_sure_of_a_crash_as_the_facts_allow(check, name, config, versions, outlook):
    report = check(config, versions, "--json")
    defect, verdict = defect_in(report, name), json.loads(report)["verdict"]
    assert defect["outlook"] == outlook
    if outlook in ("will", "depends"):
        assert defect["repaired"] and verdict["with_plugin"] == "no known defect"
        assert (verdict["without_plugin"] == "crashes") == (outlook == "will")
        only = f" Only {defect['strikes_when']}." if outlook == "depends" else ""
        assert f"{name} Crash: {defect['effect']}{only} Repaired." in check(config, versions)


@pytest.mark.any_stack
def test_a_real_trainer_run_crashes_just_where_it_says_so(check, release):
    job = FrameworkJob(stage=3, lora=True, checkpointing=True, accumulation=1, micro_batches=2)
    recipe = {**LORA, **NON_REENTRANT, "deepspeed": job.deepspeed_config()}
    defect = defect_in(check(recipe, " ".join([release, *installed_libraries()]), "--json"), "frozen-recompute")
    crashes = "CheckpointError" in trial.run_job(job, {"disable": ["frozen-recompute"]}).traceback
    assert crashes == (defect["outlook"] == "will")


def test_a_live_run_is_not_told_of_a_crash_that_one_rank_would_not_meet():
    trainer = Framework(True, LibraryVersions("4.46.3", "1.1.1"), 4)
    run = Run("0.16.1", Family.ZERO12, stage=2, accumulation_steps=4, framework=trainer)
    assert "no-sync" not in " ".join(describe_changes(run, Settings(observe=True)))


@pytest.mark.parametrize(("name", "stage"), [("zero3-paths", 3), ("moe-capacity", 2)])
def test_a_hang_that_becomes_an_error_is_not_called_repaired(check, name, stage):
    config, versions = {**ZERO3, "zero_optimization": {"stage": stage}}, "0.20.4 5.27.1 1.16.0"
    defect = defect_in(check(config, versions, "--json"), name)
    assert [defect[key] for key in ("repaired", "stops", "fails", "remedy")] == [False, True, False, ONLY_EXPLAINED]
    assert f"{defect['occasion']}. NOT repaired. {ONLY_EXPLAINED}" in check(config, versions, "--verbose")
    run = Run("0.20.4", Family.ZERO3 if stage == 3 else Family.ZERO12, stage, moe=stage == 2)
    (decision,) = (each for each in plan(run.release, run, Settings()) if each.patch.name == name)
    assert decision.reason.endswith(ONLY_EXPLAINED) and name not in " ".join(describe_changes(run, Settings()))
