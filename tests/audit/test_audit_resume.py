"""The resume check, and the file beside a checkpoint."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import as_a_fork, build, on_ranks, train

import ds_gradfix
from ds_gradfix.audit import state_file
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import FAMILIES

ZERO2 = Case(stage=2, precision="bf16", optimizer="adam", steps=2)
FILE = Path("global_step2", "ds_gradfix.json")
CASES = {
    **FAMILIES,
    "experts": Case(stage=2, precision="bf16", experts=2, ranks=4),
    "tensor-parallel": Case(stage=1, tensor_parallel=2),
    "frozen": Case(stage=3, frozen=("middle",), tied=True),
}


def with_buffers(model):
    model.head.register_buffer("seen", torch.zeros(3))
    model.head.register_buffer("mask", torch.full((2,), -torch.inf))
    model.head.register_buffer("cache", torch.rand(2) + os.getpid(), persistent=False)


def save(case, folder, settings=None, **options):
    def work():
        switch_plugin(settings or {} if settings is not False else None)
        trainee = train(case, adjust=with_buffers)
        trainee.model.head.seen += 1 + trainee.replica
        with captured_messages() as warnings:
            trainee.engine.save_checkpoint(str(folder), **options)
        return warnings

    return on_ranks(work, ranks=case.ranks)


def load(case, folder, plant=id, settings=None, **options):
    """Return the records of the load and of the step after it, and the warnings."""

    def work():
        ds_gradfix.apply(**settings or {})
        trainee = train(replace(case, seed=1, steps=4), adjust=with_buffers)
        plant(trainee)
        with captured_messages() as warnings:
            trainee.engine.load_checkpoint(str(folder), **options)
            loaded = ds_gradfix.last_audit(trainee.engine)
            trainee.step(2)
        return loaded, ds_gradfix.last_audit(trainee.engine), warnings

    results = run_ranks(work, ranks=case.ranks)
    assert all(each[:2] == results[0][:2] for each in results)
    return results[0]


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    assert save(ZERO2, folder) == []
    return folder


@pytest.fixture
def saved(saved_once, tmp_path):
    return shutil.copytree(saved_once, tmp_path / "copy")


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.parametrize("name", CASES)
def test_a_whole_load_passes_and_the_next_step_is_audited(name, tmp_path):
    case = replace(CASES[name], optimizer="adam", steps=2)
    assert save(case, tmp_path) == []
    loaded, stepped, warnings = load(case, tmp_path)
    assert (loaded.step, loaded.passed, warnings) == (2, ("resume",), [])
    assert stepped.step == 3 and {"gradient", "update", "resume"} <= set(stepped.passed)


@pytest.mark.parametrize("other", [replace(ZERO2, ranks=3, stage=1), Case(ranks=1), Case(ranks=3, stage=2)], ids=repr)
def test_the_weights_alone_in_another_layout(other, saved):
    loaded, _, warnings = load(other, saved, load_module_only=True)
    assert "weights differ from the saved" not in str(warnings) and loaded.not_judged == {}
    assert loaded.passed == ("resume",), warnings


def test_a_load_without_the_optimizers_state(saved):
    assert load(ZERO2, saved, load_optimizer_states=False)[0].passed == ("resume",)


def test_fingerprints_do_not_depend_on_the_layout(tmp_path):
    for case in (Case(ranks=1, steps=0), Case(stage=3, ranks=3, steps=0)):
        save(case, tmp_path, tag=str(case.stage))
    one, other = (state_file.read(tmp_path / tag).state["weights"] for tag in "03")
    assert len(one) == 10 and all(other[name].values == pytest.approx(one[name].values, abs=1e-6) for name in one)


def test_a_universal_checkpoint_at_another_world_size_and_stage(saved):
    def convert():
        from deepspeed.checkpoint import ds_to_universal

        sys.argv = ["", "--input_folder", str(saved / FILE.parent), "--output_folder", str(saved / "u")]
        sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1", "--inject_missing_state"]
        ds_to_universal.main(ds_to_universal.parse_arguments())

    on_ranks(convert, ranks=1)
    case = replace(ZERO2, stage=1, ranks=3, config={"checkpoint": {"load_universal": True}})
    loaded, _, warnings = load(case, saved, tag="u")
    assert loaded.passed == ("resume",), warnings

    # Another run's checkpoint of the same step is not taken for its source.
    kept = (saved / FILE).read_bytes()
    save(replace(ZERO2, seed=2), saved)
    assert load(case, saved, tag="u")[0].not_judged == {"resume": "the checkpoint has no ds_gradfix.json"}
    (saved / "u" / FILE.name).write_bytes(kept)
    assert load(case, saved, tag="u")[0].passed == ("resume",)


def lose_optimizer_state(trainee):
    trainee.adapter.inner.load_state_dict = as_a_fork(lambda state: None)


def lose_buffer(trainee):
    load = trainee.engine.load_module_state_dict
    trainee.engine.load_module_state_dict = as_a_fork(
        lambda **arguments: load(**arguments) or trainee.model.head.seen.zero_()
    )


def keep_old_master_weights(trainee):
    wrapper = trainee.engine.optimizer
    load_state_dict = wrapper.load_state_dict

    def load_all_else(*args, **kwargs):
        old = wrapper.single_partition_of_fp32_groups[0].detach().clone()
        load_state_dict(*args, **kwargs)
        wrapper.single_partition_of_fp32_groups[0].data.copy_(old)

    wrapper.load_state_dict = as_a_fork(load_all_else)


@pytest.mark.parametrize(
    ("plant", "what", "name"),
    [
        (lose_optimizer_state, "optimizer states", "head.bias"),
        (lose_buffer, "buffers", "head.seen"),
        (keep_old_master_weights, "master weights", "stem.weight"),
    ],
)
def test_what_a_load_loses_is_named(plant, what, name, saved):
    loaded, stepped, warnings = load(ZERO2, saved, plant)
    finding, *of_counts = loaded.findings
    assert ["step count is 4" in each.text for each in of_counts] == ([True] if plant is lose_optimizer_state else [])
    assert finding.kind == "resume" and f"the loaded {what} differ" in finding.text and name in finding.parameters
    assert warnings.count(finding.text) == 1 and "resume" in [each.kind for each in stepped.findings]


def test_the_wrong_tag(saved):
    save(replace(ZERO2, steps=1), saved)

    def plant(trainee):
        for name in ("_load_checkpoint", "_load_zero_checkpoint"):
            method = getattr(trainee.engine, name)
            setattr(trainee.engine, name, lambda where, tag, it=method, **more: it(where, "global_step1", **more))

    assert "the loaded weights differ" in load(ZERO2, saved, plant, tag="global_step2")[0].findings[0].text


def test_stale_master_weights_are_found_without_the_file(tmp_path):
    save(FAMILIES["unfused"], tmp_path, settings=False)
    loaded, stepped, _ = load(
        FAMILIES["unfused"], tmp_path, settings={"disable": "resume-masters"}, load_optimizer_states=False
    )
    assert loaded.passed == () and loaded.not_judged == {"resume": "the checkpoint has no ds_gradfix.json"}
    assert "after the load, these weights differ from their master weights" in stepped.findings[0].text


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_text(path.read_text()[:99]), "is damaged"),
        (lambda path: path.write_bytes(b"\xff\x00\xfe"), "is damaged"),
        (lambda path: path.write_text("[]"), "is damaged"),
        (lambda path: path.write_text(path.read_text().replace("0.1", "0.2")), "its checksum is wrong"),
        (lambda path: path.write_text('{"version": 2}'), "has version 2"),
        (lambda path: (path.unlink(), path.mkdir()), "cannot be read"),
    ],
)
def test_a_damaged_file_never_stops_a_load(damage, words, saved):
    damage(saved / FILE)
    loaded, stepped, (warning,) = load(ZERO2, saved, settings={"strict": True})
    assert words in warning and words in loaded.not_judged["resume"] and "gradient" in stepped.passed


def test_an_unwritable_file_never_stops_a_save(tmp_path):
    (tmp_path / FILE).mkdir(parents=True)
    (warning,) = save(ZERO2, tmp_path, settings={"strict": True})
    assert "Could not write" in warning and (tmp_path / "latest").exists() and not list(tmp_path.rglob("*.tmp"))


def test_frozen_weights_that_a_save_leaves_out(tmp_path):
    case = replace(ZERO2, frozen=("middle",))
    save(case, tmp_path, exclude_frozen_parameters=True)
    assert load(case, tmp_path, load_module_strict=False)[0].passed == ("resume",)


def test_the_file_has_its_version_and_stock_ignores_it(saved, release):
    content = json.loads((saved / FILE).read_text(), parse_constant=pytest.fail)
    assert (content["version"], content["step"], content["releases"]["deepspeed"]) == (1, 2, release)
    assert {kind for kind, by_name in content["fingerprints"].items() if by_name} == {
        *("weights", "masters", "exp_avg", "exp_avg_sq", "buffers")
    }
    assert list(content["fingerprints"]["buffers"]) == ["head.seen"]
    assert on_ranks(lambda: build(ZERO2, adjust=with_buffers).engine.load_checkpoint(str(saved))[0])
