"""Recipes, checkpoints, and what people paste in place of a config."""

import json
import os
import pickle
import zipfile

import pytest
from helpers import on_ranks, run_python, train
from hypothesis import given
from hypothesis import strategies as st

import ds_gradfix
from ds_gradfix.cli import main
from ds_gradfix.configs import ConfigError, read_config
from ds_gradfix.configs.possible_runs import possible_runs
from ds_gradfix.verify.own_config import ScaledConfig
from ds_gradfix.verify.replay.case import Case

OPEN = ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu")
AUTO = {
    **dict.fromkeys(OPEN, "auto"),
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2},
}
STATE = {"ds_version": "0.15.4+unknown", "ds_config": {**AUTO, "gradient_accumulation_steps": 4}, "global_steps": 500}


@pytest.fixture
def read(tmp_path):
    def read(text, name="recipe.yaml"):
        (tmp_path / "zero2.json").write_text(json.dumps(AUTO))
        (tmp_path / "examples").mkdir(exist_ok=True)
        (path := tmp_path / "examples" / name).write_text(text)
        return read_config(str(path))

    return read


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("model_name_or_path: m\nstage: sft\ndeepspeed: zero2.json", (2, False, False, 1, 1.0)),
        (
            "model_name_or_path: m\nstage: sft\npure_bf16: true\nmax_grad_norm: 0\ndeepspeed: zero2.json",
            (2, False, True, 1, 0),
        ),
        (
            "base_model: m\nbf16: auto\nfp16:\ngradient_accumulation_steps: 4\ndeepspeed: zero2.json",
            (2, "auto", "auto", 4, "auto"),
        ),
        (f"base_model: m\nfp16: true\ndeepspeed: {json.dumps(AUTO)}", (2, True, False, "auto", "auto")),
        (f"base_model: m\nmax_grad_norm: 5e-1\ndeepspeed: '{json.dumps(AUTO)}'", (2, "auto", "auto", "auto", 0.5)),
        ("model: m\ntorch_dtype: bfloat16\ndeepspeed: zero3_offload", (3, False, True, "auto", "auto")),
    ],
)
def test_a_recipe_resolves_what_it_tells_and_no_more(read, recipe, expected):
    loaded = read(recipe)
    config = loaded.config
    switches = (config[name]["enabled"] for name in ("fp16", "bf16"))
    assert (config["zero_optimization"]["stage"], *switches, config[OPEN[0]], config[OPEN[1]]) == expected
    assert loaded.driver == "trainer" and ("offload" in recipe) == ("offload_param" in config["zero_optimization"])


def test_a_config_with_a_scripts_own_keys_is_no_recipe(read):
    assert read(json.dumps({**AUTO, "model": "m", "deepspeed": "on"}), "a.json").driver is None


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "base_model: m\nbf16: true", "has no deepspeed key"),
        ("a.yaml", "model: m\ndeepspeed: true", "takes a path, a mapping or one of zero0"),
        ("a.yaml", "model: m\ndeepspeed: a.yaml", "this is a recipe, but"),
        ("a.yaml", "deepspeed: zero2\ngradient_accumulation_steps: many", "takes a whole number"),
        ("a.yaml", "deepspeed:\n  stage: 2", "a fragment.*zero_optimization"),
        ("a.json", '{"stage": 2, "overlap_comm": true}', "a fragment.*zero_optimization"),
        ("a.txt", '"zero_optimization": {\n "stage": 2\n},\n"bf16": {"enabled": true}', "without the outer"),
        ("a.json", '"zero_optimization": {\n "stage": 2\n}\n}', "without the outer"),
        ("a.txt", "Copy-and-paste\n\n- `Accelerate` version: 1.2.1\n- Platform: Linux", "output of `accelerate env`"),
    ],
)
def test_the_error_says_what_was_given_in_place_of_a_config(read, name, text, cause):
    with pytest.raises(ConfigError, match=cause):
        read(text, name)


@pytest.mark.parametrize(
    "config",
    [
        {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2},
        {"train_batch_size": 8, "torch_autocast": {"enabled": True}, "zero_optimization": True},
        {"train_batch_size": 8, "bfloat16": {"enabled": True}, "zero_optimization": {"stage": 2, "cpu_offload": True}},
        AUTO,
    ],
)
def test_verify_runs_one_of_the_runs_that_check_plans(config):
    def facts(it, steps):
        return it.stage, it.precision, it.autocast, it.offload, min(steps, 3)

    case, runs = ScaledConfig(config, "0.20.3").case, [each.run for each in possible_runs(config, "0.20.3")]
    longest = max(run.accumulation_steps for run in runs)
    assert facts(case, case.accumulation) in {facts(run, longest) for run in runs}


@pytest.mark.any_release
@pytest.mark.parametrize(("stage", "plugin"), [(2, False), (3, True)])
def test_a_real_checkpoint_tells_its_release_and_config_without_deepspeed(stage, plugin, tmp_path, release):
    def work():
        if plugin:
            ds_gradfix.apply()
        train(Case(stage=stage, accumulation=2, steps=2)).engine.save_checkpoint(str(tmp_path / "checkpoint-2"))

    on_ranks(work)
    script = f"from ds_gradfix.cli import main; import sys; main(['check', {str(tmp_path)!r}, '--json'])"
    report = json.loads(run_python(script + "; assert 'deepspeed' not in sys.modules").stdout)
    assert report["deepspeed"] == release.removesuffix("+unknown")
    assert (report["past_run"]["steps"], report["past_run"]["had_plugin"]) == (2, plugin)
    assert (report["evidence"]["verdict"], report["evidence"]["not_checked"]) == ("no fault found", [])
    assert (report["verdict"]["without_plugin"] == "wrong") == (stage == 2 and release.startswith("0.17.6"))


def stored(folder, pickled):
    (tag := folder / "global_step500").mkdir(exist_ok=True)
    with zipfile.ZipFile(tag / "mp_rank_00_model_states.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    return str(folder)


def test_trainers_checkpoint_is_judged_by_the_transformers_of_its_time(tmp_path, capsys):
    (tmp_path / "trainer_state.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"transformers_version": "4.47.1"}')
    assert main(["check", stored(tmp_path, pickle.dumps(STATE))]) == 0
    text = capsys.readouterr().out
    assert "0.15.4, under Trainer (transformers 4.47.1)" in text and "at step 500 with no sign of the plugin" in text
    assert "Without the plugin: WRONG" in text and "the worst first:\n  double-division" in text


def test_no_code_of_a_pickle_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert read_config(stored(tmp_path, pickle.dumps({"client": MakesAFolder(), **STATE}))).past_run.steps == 500
    assert not (tmp_path / "made").exists()


def test_a_checkpoint_that_holds_only_a_path(tmp_path):
    place = stored(tmp_path, pickle.dumps({**STATE, "ds_config": "zero2.json"}))
    with pytest.raises(ConfigError, match=r"names zero2\.json, and there is no such file"):
        read_config(place)
    (tmp_path / "zero2.json").write_text(json.dumps(AUTO))
    assert "as it is today" in read_config(place).notes[0]


def test_unusable_checkpoints_are_named(tmp_path):
    with pytest.raises(ConfigError, match="without a DeepSpeed checkpoint"):
        read_config(str(tmp_path))
    endless = [0]
    for _ in range(25):
        endless = [endless] * 9
    for pickled, cause in [
        (pickle.dumps({**STATE, "ds_config": {"a": endless}}), "larger than the limit"),
        (pickle.dumps([1]), "holds no release"),
        (pickle.dumps(STATE)[:40], "Was it copied whole"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            read_config(stored(tmp_path, pickled))


@given(st.integers(0, len(pickle.dumps(STATE)) - 1), st.integers(0, 255))
def test_a_damaged_pickle_is_read_or_refused(tmp_path_factory, position, value):
    damaged = bytearray(pickle.dumps(STATE))
    damaged[position] = value
    assert main(["check", stored(tmp_path_factory.mktemp("run"), bytes(damaged)), "--driver", "deepspeed"]) in (0, 1, 2)
