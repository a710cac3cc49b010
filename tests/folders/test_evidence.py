"""What `check FOLDER` finds in a checkpoint, an export and Trainer's log, and what it says of the run."""

import json
import math
import os
import shutil
import sys
import zipfile

import pytest
from folder_checks import check, check_text
from helpers import ROOT, on_ranks
from hypothesis import given
from hypothesis import strategies as st
from trainer_run import config, run_trainer, scale_gradient

import ds_gradfix
from ds_gradfix.cli import main
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

RELEASED = ROOT / "tests" / "release-047412b"
WEIGHT = "layers.0.weight"


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    prepare_cpu()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run(name, stage=2, settings=None, gradient=1.0, load=None):
        if settings is not None:
            ds_gradfix.apply(**settings)
        model = probe.make_model((5,), (3,), value=1.0)
        engine = probe.build(Case(stage=stage), model, torch.optim.AdamW(model.parameters()))
        if load:
            engine.load_checkpoint(str(root / load))
        probe.train(engine, [gradient, 1.0])
        engine.save_checkpoint(str(root / name))
        torch.distributed.barrier()
        ds_gradfix.unapply()

    def work():
        run("stock")
        run("zero3", stage=3)
        run("ruined", stage=0, gradient=math.nan)
        run("observed", settings={"observe": True})
        run("repaired", settings={})
        run("continued", settings={}, load="repaired")
        run("late", settings={}, load="stock")
        run("later", settings={}, load="late")
        run("disabled", settings={"disable": ["post-clip-norm"]})

    root = tmp_path_factory.mktemp("runs")
    on_ranks(work, seconds=120)
    return root


def test_a_run_that_has_applied_a_nan_is_ruined(runs):
    code, evidence = check(runs / "ruined")
    assert (code, evidence["verdict"], evidence["checked"]) == (1, "ruined", [])
    assert WEIGHT in evidence["findings"]["non-finite"]
    text = check_text(runs / "ruined")[1]
    assert "no known defect" not in text and "What can ruin such a run: nonfinite-skip" in text


@pytest.mark.parametrize(
    ("name", "kind", "says_repaired"),
    [
        ("stock", "stock", False),
        ("observed", "observed", False),
        ("repaired", "repaired", True),
        ("continued", "repaired", True),
        ("late", "partly repaired", False),
        ("later", "partly repaired", False),
        (RELEASED, "cannot tell", False),
    ],
)
def test_only_a_run_that_was_repaired_is_called_so(runs, name, kind, says_repaired, capsys):
    main(["check", str(runs / name), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["past_run"]["plugin"], report["evidence"]["verdict"]) == (kind, "no fault found")
    assert any(each["was_repaired"] for each in report["defects"]) == says_repaired
    assert ("Repaired" in check_text(runs / name, "--verbose")[1]) == says_repaired


def test_a_disabled_repair_and_the_step_of_a_resume_are_told(runs):
    assert "that was applied. The plugin has a repair, which was NOT on" in check_text(runs / "disabled")[1]
    assert check(runs / "disabled")[1]["past_run"]["plugin"] == "partly repaired"
    assert "only after step 1." in check_text(runs / "later")[1]


def test_a_file_that_an_earlier_run_has_left_proves_nothing(runs, tmp_path):
    shutil.copytree(runs / "stock", tmp_path / "run")
    shutil.copy(runs / "continued/global_step2/ds_gradfix.json", tmp_path / "run/global_step1")
    assert check(tmp_path / "run")[1]["past_run"]["plugin"] == "cannot tell"
    code, text = check_text(tmp_path, "--against", tmp_path / "run")
    assert code == 2 and "is from step 2" in text


@pytest.mark.any_release
@pytest.mark.parametrize(("place", "names"), [(2, set()), (3, {"layers.1.weight", "layers.1.weight (exp_avg)"})])
def test_a_nan_in_a_zero3_shard_is_named_unless_it_is_padding(runs, place, names, tmp_path):
    shutil.copytree(runs / "zero3", tmp_path / "run")
    (path,) = tmp_path.glob("run/*/*rank_1_*optim_states.pt")
    state = torch.load(path, weights_only=False)
    own = state["optimizer_state_dict"]
    for flat in (own["fp32_flat_groups"][0], own["optimizer_state_dict"]["state"][0]["exp_avg"]):
        flat.data[place] = math.nan
    torch.save({**state, "best_loss": torch.tensor(math.nan)}, path)
    assert check(tmp_path)[1]["findings"].get("non-finite", set()) == names
    path.unlink()
    assert "The shards of 1 of 2 ranks are not in this folder" in check_text(tmp_path)[1]


def test_a_checkpoint_is_read_where_parents_cannot_be_sliced(monkeypatch):
    """That is so on Python 3.9."""
    kind = type(RELEASED.parents)
    by_index = kind.__getitem__
    monkeypatch.setattr(kind, "__getitem__", lambda parents, index: by_index(parents, int(index)))
    assert check(RELEASED)[1]["findings"] == {}


def test_many_folders_get_a_row_each(runs, tmp_path, capsys):
    folders = [*map(str, sorted(runs.iterdir())), str(tmp_path)]
    assert main(["check", *folders]) == 2
    _, *rows, _ = capsys.readouterr().out.splitlines()
    assert [row.split()[0] for row in rows] == folders and rows[-1].endswith("unusable")
    assert [row.split()[0] for row in rows if "RUINED (non-finite" in row] == [str(runs / "ruined")]
    assert main(["check", *folders[:-1], "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)) == len(folders) - 1


def export(folder, name="model.safetensors", **tensors):
    from safetensors.torch import save_file

    save = torch.save if name.endswith(".bin") else save_file
    save({key.replace("__", "."): torch.tensor(values) for key, values in tensors.items()}, folder / name)
    return folder


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("tensors", "findings"),
    [
        (dict(a=[1.0], mask=[0.0, -math.inf], count=3, flags=[True], no_columns=[[]]), {}),
        (dict(a=[1.0], b=[]), {"empty": {"b"}}),
        ({}, {"empty": set()}),
        (dict(a=[0.0, math.nan], b=[1.0, math.inf], c=[1.0]), {"non-finite": {"a", "b"}}),
        (dict(q__lora_A__weight=[1.0], q__lora_B__weight=[0.0]), {"unmoved": {"q.lora_B.weight"}}),
        (dict(k__lora_B__weight=[1e-30], q__lora_B__weight=[0.0]), {}),
    ],
)
def test_an_export_alone(tmp_path, name, tensors, findings):
    code, evidence = check(export(tmp_path, name, **tensors))
    assert (code, evidence["findings"]) == (int(bool(findings)), findings)


@pytest.mark.parametrize(
    ("entry", "count", "outcome"),
    [
        (dict(loss=0.0, grad_norm=math.nan), 2, "findings"),
        (dict(loss=0.0, grad_norm=1.4142135381698608), 2, "findings"),
        (dict(loss=2.1, grad_norm=1.0), 3, "findings"),
        (dict(loss=0.0), 2, "findings"),
        (dict(loss=0.0, grad_norm=0.0, reward=1.0), 9, "not_checked"),
        (dict(loss=math.nan), 2, "findings"),
        (dict(loss=0.0, grad_norm_pre_clip=None), 2, "findings"),
        (dict(loss=0.0, grad_norm=math.nan), 1, "not_checked"),
        (dict(loss=0.0, grad_norm=0.37), 9, "not_checked"),
        (dict(loss=2.1, grad_norm=1.0, grad_norm_pre_clip=3.2), 9, None),
    ],
)
def test_trainers_log(tmp_path, entry, count, outcome):
    history = [
        {"loss": 0.0, "grad_norm": math.inf},
        {"loss": 2.5, "grad_norm": 0.8},
        *[entry] * count,
        {"eval_loss": 1},
    ]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    code, evidence = check(export(tmp_path, a=[1.0]))
    assert [key for key in ("findings", "not_checked") if "log" in evidence[key]] == ([outcome] if outcome else [])
    assert code == (outcome == "findings")


@pytest.mark.slow
@pytest.mark.any_stack
def test_trainers_own_files_show_a_nan_that_was_applied_and_not_one_that_was_skipped(tmp_path):
    def work():
        for name in ("stock", "repaired"):
            run = dict(output_dir=str(tmp_path / name), save_strategy="steps", save_steps=6, max_steps=6)
            run_trainer(lambda model: scale_gradient(model, {2: math.nan}), {"bias": "all"}, deepspeed=config(0), **run)
            ds_gradfix.apply()

    on_ranks(work, seconds=240)
    assert check(tmp_path / "stock")[1]["findings"].keys() == {"non-finite", "log"}
    code, evidence = check(tmp_path / "repaired")
    assert (code, evidence["not_checked"], evidence["past_run"]["plugin"]) == (0, {}, "repaired")


def test_a_log_without_losses_is_not_passed_over_in_silence(tmp_path):
    (tmp_path / "trainer_state.json").write_text('{"log_history": [{"loss": "0.0"}]}')
    assert check(export(tmp_path, a=[1.0]))[1]["not_checked"].keys() == {"log"}


def test_progress_shows_only_on_a_terminal(tmp_path, capsys, monkeypatch):
    main(["check", str(export(tmp_path, a=[1.0] * 10**5))])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["check", str(tmp_path), "--json"])
    output = capsys.readouterr()
    assert "Reading tensors: 99.9%" in output.err and output.err.endswith("\r\x1b[K") and json.loads(output.out)["ok"]


def test_no_code_of_an_export_runs_and_its_names_stay_text(tmp_path, capsys):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"hook": MakesAFolder(), "a\x1b[2J\nb": torch.empty(0)}, tmp_path / "pytorch_model.bin")
    assert main(["check", str(tmp_path)]) == 1 and not (tmp_path / "made").exists()
    assert "a\\x1b[2J\\nb" in capsys.readouterr().out


def test_unusable_exports_are_refused_with_the_cause(tmp_path):
    def refusal(name, write):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        write(folder / name)
        code, text = check_text(folder)
        assert code == 2
        return text

    def huge(path):
        path.write_bytes((2**31).to_bytes(8, "little"))
        os.truncate(path, 2**32)

    def compressed(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("archive/data.pkl", b"}.")

    whole = (export(tmp_path, a=[1.0] * 9) / "model.safetensors").read_bytes()
    assert "past the end" in refusal("model.safetensors", lambda path: path.write_bytes(whole[:-1]))
    assert "Git LFS" in refusal("model.safetensors", lambda path: path.write_text("version https://git-lfs"))
    assert "limit of 64 MiB" in refusal("model.safetensors", huge)
    assert "limit of 64 MiB" in refusal("model.safetensors.index.json", huge)
    assert "not a regular file" in refusal("model.safetensors", os.mkfifo)
    assert "Did the save finish" in refusal("model-00001-of-00002.safetensors", lambda path: path.write_bytes(whole))
    assert "compressed" in refusal("pytorch_model.bin", compressed)
    assert "repeats" in refusal("pytorch_model.bin", lambda path: torch.save({"a": torch.ones(1).expand(2**40)}, path))
    assert "without a DeepSpeed checkpoint or an exported model" in refusal("README.md", lambda path: path.touch())


@given(st.sampled_from(["model.safetensors", "pytorch_model.bin"]), st.integers(0, 400), st.integers(0, 255))
def test_a_damaged_export_is_read_or_refused(tmp_path_factory, name, position, value):
    path = export(tmp_path_factory.mktemp("run"), name, weight=[[1.0, 2.0, 3.0, 4.0]] * 3, bias=[1.0] * 3) / name
    damaged = bytearray(path.read_bytes())
    damaged[position % len(damaged)] = value
    path.write_bytes(damaged)
    assert check_text(path, "--against", RELEASED)[0] in (1, 2)
