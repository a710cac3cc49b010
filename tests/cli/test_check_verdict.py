"""check's verdict, held against what stock DeepSpeed really does."""

import json

import pytest
from maintenance.releases import PINNED
from maintenance.results import CONTROLS, MatrixTarget, read_matrix, read_results

from ds_gradfix.cli import main
from ds_gradfix.configs import LoadedConfig
from ds_gradfix.configs.checkpoint import PastRun
from ds_gradfix.configs.report import check_config
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.settings import Settings
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import SCENARIOS, STACK_SCENARIOS, Scenario

ZERO2 = {"gradient_accumulation_steps": 4, "gradient_clipping": 1, "zero_optimization": {"stage": 2}}
AUTO = {**ZERO2, "gradient_accumulation_steps": "auto"}


def verdict_on(job, release, versions):
    config = job.deepspeed_config()
    if job.count_in_config:
        config["gradient_accumulation_steps"] = job.accumulation
    loaded = LoadedConfig("recipe", config, (), driver="trainer", asked_steps=job.accumulation)
    return check_config(loaded, release, Settings(), versions=versions).verdict


def test_under_trainer_it_agrees_with_the_matrix_of_library_versions():
    ordinary = [each for each in STACK_SCENARIOS if each.proves == "trainer" and each.patch != "resume-schedule"]
    allowed = {"right": ("no known defect", "slightly off"), "wrong": ("wrong",), "crash": ("crashes",)}
    for target, rows in read_matrix().items():
        for each in (each for each in ordinary if each.id in rows and rows[each.id].stock.verdict in allowed):
            verdict = verdict_on(each.job, target.release, target.stack.library_versions)
            assert verdict["without_plugin"] in allowed[rows[each.id].stock.verdict], (target, each.id)
            assert verdict["with_plugin"] == "no known defect"


@pytest.mark.parametrize("release", PINNED)
def test_it_calls_no_run_wrong_that_the_matrix_found_right(release):
    cases = {f"control/{name}": case for name, case in CONTROLS.items()}
    cases.update({each.id: each.case for each in SCENARIOS if not (each.runner or each.case.experts)})
    right = [name for name, row in read_results(MatrixTarget(release)).items() if row.stock.verdict == "right"]
    verdicts = {
        name: check_config(LoadedConfig(name, cases[name].deepspeed_config(), ()), release, Settings()).verdict
        for name in right
        if name in cases
    }
    assert (
        len(verdicts) > 10
        and [name for name in verdicts if verdicts[name]["without_plugin"] in ("wrong", "crashes")] == []
    )


@pytest.mark.any_stack
@pytest.mark.parametrize("offload", [False, True])
def test_it_predicts_a_real_trainer_run(offload, release):
    job = FrameworkJob(offload=offload)
    stock = Scenario("", "", Case(), job=job).run(None)
    assert (verdict_on(job, release, installed_libraries())["without_plugin"] == "wrong") == (stock.verdict == "wrong")


@pytest.fixture
def check(capsys):
    def check(config, release, *options):
        main(["check", json.dumps(config), "--deepspeed", release, *options])
        return capsys.readouterr().out

    return check


def test_only_the_last_micro_batch_counts_where_that_is_true(check):
    assert "Without the plugin: WRONG" in (text := check(ZERO2, "0.18.2", "--driver", "trainer")).split("\n")[1]
    assert text.index("zero2-accumulation") < text.index("post-clip-norm")
    assert "Only with gradient accumulation" in " ".join(check(AUTO, "0.18.2").split())
    assert "last micro-batch" not in check(ZERO2, "0.18.9", "--driver", "trainer", "--verbose")
    assert "last micro-batch" not in check(ZERO2, "0.18.9", "--driver", "deepspeed")
    assert "must all count as its boundary" in " ".join(check(ZERO2, "0.18.9", "--verbose").split())


def test_a_healthy_config_gets_a_few_lines_that_end_with_what_was_not_checked(check):
    lines = check(AUTO, "0.20.3").splitlines()
    assert len(lines) < 16 and lines[-1].startswith("Not checked") and "DS_GRADFIX_OBSERVE" in lines[-1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"scheduler": {"type": "WarmupDecayLR"}, "optimizer": {"type": "Adam", "params": {"lr": 1}}},
            ["wrong", "stopped"],
        ),
        ({"gradient_cliping": 1}, ["mistakes"] * 2),
        ({"fp16": {"enabled": True}}, ["slightly off", "no known defect"]),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, ["refused"] * 2),
        ({"fp16": {"enabled": "auto"}, "zero_optimization": {"stage": 0}}, ["depends", "no known defect"]),
    ],
)
def test_the_verdicts(check, changes, expected):
    assert list(json.loads(check({**ZERO2, **changes}, "0.20.3", "--json"))["verdict"].values()) == expected


@pytest.mark.parametrize(("release", "outlook"), [("0.14.0", "depends"), ("0.18.9", "depends"), ("0.20.3", "could")])
def test_a_stream_race_that_ordinary_runs_meet_is_not_folded_away(check, release, outlook):
    report = json.loads(check({**ZERO2, "zero_optimization": {"stage": 2, "overlap_comm": True}}, release, "--json"))
    assert [each["outlook"] for each in report["defects"] if each["name"] == "overlap-comm"] == [outlook]


def test_several_files_are_all_judged_and_the_worst_code_counts(tmp_path, capsys):
    for name, config in {"good": ZERO2, "bad": {**ZERO2, "grad_clip": 1}}.items():
        (tmp_path / name).write_text(json.dumps(config))
    good, bad, gone = (str(tmp_path / name) for name in ("good", "bad", "gone"))
    assert main(["check", bad, good]) == 1 and capsys.readouterr().out.count("Without the plugin") == 2
    assert main(["check", gone, good, bad, "--json"]) == 2
    output = capsys.readouterr()
    assert [each["ok"] for each in json.loads(output.out)] == [False, True, False] and "no such file" in output.err


FETCHING = {"zero_optimization": {"stage": 3, "stage3_use_all_reduce_for_fetch_params": True}}
CONVERTING = {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}, "communication_data_type": "fp16"}
RECIPE = {"model_name_or_path": "some/model", "stage": "sft", "deepspeed": AUTO}


@pytest.mark.parametrize(
    ("config", "versions", "name", "expected"),
    [
        (RECIPE, "0.18.5 --transformers 5.1.0", "trainer-prepare", ["crashes", "no known defect"]),
        (CONVERTING, "0.18.0", "bucket-dtype", ["crashes", "no known defect"]),
        ({**CONVERTING, "fp16": {"enabled": "auto"}}, "0.18.0", "bucket-dtype", ["may crash", "no known defect"]),
    ],
)
def test_it_predicts_a_crash_and_names_the_repair_or_the_way_round(check, config, versions, name, expected):
    config = config if config is RECIPE else {**config, "gradient_accumulation_steps": 1}
    report = json.loads(check(config, *versions.split(), "--json"))
    (defect,) = (each for each in report["defects"] if each["name"] == name)
    assert list(report["verdict"].values()) == expected and defect["harm"] == "crash"
    assert defect["fails"] == bool(defect["remedy"]) == (expected[1] == "crashes") != report["ok"]
    text = " ".join(check(config, *versions.split()).split())
    assert f"{name} Crash: {defect['effect']}" in text
    assert (f"NOT repaired. {defect['remedy']}" in text) == defect["fails"]


def test_a_crash_that_needs_an_event_is_listed_and_fails_no_config(check):
    config = {**ZERO2, "zero_optimization": {"stage": 3}}
    report = json.loads(check(config, "0.20.4", "--json"))
    assert report["ok"] and {"empty-gather", "missing-shard"} <= {each["name"] for each in report["defects"]}
    assert "could crash or hang the run" in check(config, "0.20.4")
    assert "ds_to_universal" in check(config, "0.20.4", "--verbose")


def test_a_crash_does_not_hide_what_a_past_run_did_wrong():
    past = LoadedConfig("past", FETCHING, (), past_run=PastRun("0.16.9", 10, False, False, None))
    assert check_config(past, "0.16.9", Settings()).verdict["without_plugin"] == "wrong"


@pytest.mark.parametrize("release", ["0.13.5", "0.17.3"])
def test_what_can_ruin_a_run_comes_first(check, release):
    config = {**ZERO2, "gradient_accumulation_steps": 1, "zero_optimization": {"stage": 2, "overlap_comm": True}}
    assert check(config, release).split("\n\n")[1].startswith("What can ruin such a run:\n  overlap-comm")
