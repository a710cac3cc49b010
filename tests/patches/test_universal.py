"""A universal resume follows what the checkpoints record, and guesses nothing where they record nothing."""

import os
import shutil
from dataclasses import replace

import pytest
from helpers import all_warnings, on_ranks, stop_of

import ds_gradfix
from ds_gradfix.compat.checkpoints.universal import regrouped_schedule
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils import saved_files
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay import checkpoints, probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.checkpoints import TAG, UNIVERSAL_TAG
from ds_gradfix.verify.scenarios.loading import PIPELINE, build_pipeline, train_pipeline
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

FORCED = {"enable": ["universal-resume"]}
GROUPED = Case(stage=2, load="universal")


def only_on(releases):
    return pytest.mark.skipif(not within(installed_release(), releases), reason=f"needs DeepSpeed {releases}")


def resumed_pipeline(tamper):
    """Beside the checkpoint lies one of another run, with the same config and step and so the same model files."""
    ds_gradfix.apply()
    folder = scratch_folder()
    train_pipeline(other := build_pipeline(PIPELINE, 0, (3.0, 3.0)), range(2))
    next(other.module.buffers()).fill_(7)
    checkpoints.save_universal(other, folder / "other")
    train_pipeline(first := build_pipeline(PIPELINE, 0, (1.0, 0.25)), range(2))
    checkpoints.save_universal(first, folder)
    if probe.rank() == 0:
        shutil.move(folder / "other" / TAG, folder / "another")
        tamper(folder)
    torch.distributed.barrier()
    engine = build_pipeline(PIPELINE, 2, (0.5, 0.5))
    with captured_messages() as warnings:
        engine.load_checkpoint(str(folder), UNIVERSAL_TAG)
    rate, forwards = engine.basic_optimizer.param_groups[0]["lr"], float(next(engine.module.buffers()))
    return rate, forwards, ds_gradfix.last_audit(engine), warnings


@only_on(">=0.14.1")
def test_a_pipeline_is_restored_and_audited_by_its_own_source():
    first, second = run_ranks(resumed_pipeline, lambda folder: None)
    assert (first[:2], second[:2]) == ((1.0, 2), (0.25, 2))
    assert first[2].passed == ("resume",) and first[3] == []


@only_on(">=0.14.1,<=0.20.3")
def test_without_its_source_a_pipeline_that_had_buffers_stops():
    text = stop_of(lambda: resumed_pipeline(lambda folder: shutil.rmtree(folder / TAG)), "universal-resume")
    assert "lacks the pipeline's 2 buffers" in text


@only_on(">=0.14.5")
def test_frozen_weights_are_cut_anew_for_another_number_of_ranks(tmp_path):
    def built(case, step):
        ds_gradfix.apply()
        model = probe.make_model((6,), (7,), (2,))
        for layer in model.layers[1:]:
            layer.weight.requires_grad_(False).copy_(torch.arange(layer.weight.numel()) - step)
        with probe.cpu_adam() as adam:
            return probe.build(case, model, adam([model.layers[0].weight]), step, mpu=checkpoints.mpu_for(case))

    def save():
        probe.train(engine := built(case, 0), [1.0, 1.0, 1.0])
        checkpoints.save_universal(engine, tmp_path)

    def load():
        probe.read(engine := built(case, 2))  # The small weights then stay gathered.
        with captured_messages() as warnings:
            engine.load_checkpoint(str(tmp_path), UNIVERSAL_TAG)
        return probe.read(engine)[6:].tolist(), warnings

    case = Case(3, offload=True, load="universal", resume_at=2, zero={"stage3_param_persistence_threshold": 2})
    on_ranks(save, ranks=3)
    assert run_ranks(load) == [([*range(7), 0, 1], [])] * 2


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_the_script_has_not_named_runs_no_code(tmp_path, zipped):
    content = {"weight": torch.arange(3.0), "object": MakesFolder(tmp_path / "made")}
    torch.save(content, tmp_path / "file.pt", _use_new_zipfile_serialization=zipped)
    assert saved_files.read_untrusted(tmp_path / "file.pt")["weight"].tolist() == [0, 1, 2]
    assert not (tmp_path / "made").exists()


def rates_after_resume(saved, loaded, regroup, **how):
    def built(case, step, arrange):
        model = probe.make_model((9,), (12,))
        optimizer = torch.optim.AdamW(arrange(probe.one_group_each(model)))
        return probe.build(case, model, optimizer, step, mpu=checkpoints.mpu_for(case))

    probe.train(first := built(saved, 0, list), [1.0, 1.0])
    checkpoints.save_universal(first, scratch_folder())
    (engine := built(loaded, 1, regroup)).load_checkpoint(str(scratch_folder()), UNIVERSAL_TAG, **how)
    return [group["lr"] for group in engine.basic_optimizer.param_groups]


def swapped(groups):
    return groups[::-1]


@only_on(">=0.20.4")
@pytest.mark.parametrize("settings", [{}, FORCED], ids=["default", "forced"])
@pytest.mark.parametrize("stages", [(2, 3), (3, 2)], ids=str)
def test_a_load_into_another_stage_is_left_right(stages, settings):
    def work():
        ds_gradfix.apply(**settings)
        return rates_after_resume(*(replace(GROUPED, stage=stage) for stage in stages), swapped)

    assert on_ranks(work) == [0.5, 1.0]


@only_on(">=0.14.1")
def test_a_load_without_the_optimizer_never_gives_a_group_the_learning_rate_of_another():
    def work():
        ds_gradfix.apply(**FORCED)
        return rates_after_resume(GROUPED, GROUPED, swapped, load_optimizer_states=False)

    assert on_ranks(work) == [0.5, 1.0]


@only_on(">=0.14.1,<=0.20.3")
def test_groups_that_were_joined_are_named():
    def joined(groups):
        return [param for group in groups for param in group["params"]]

    (warning,) = all_warnings(rates_after_resume, GROUPED, GROUPED, joined)
    assert "Parameter group 0 holds parameters that were saved with different optimizer settings" in warning


def test_a_sequence_of_schedulers_follows_the_groups():
    def state_for(rates):
        optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])
        kinds = torch.optim.lr_scheduler
        parts = [kinds.LinearLR(optimizer), kinds.CosineAnnealingLR(optimizer, 10)]
        return kinds.SequentialLR(optimizer, parts, [5]).state_dict()

    saved = state_for([1.0, 0.5])
    assert regrouped_schedule(saved, [(saved, (1, 2)), (saved, (0, 2))]) == state_for([0.5, 1.0])


def test_a_learning_rate_that_numpy_has_computed_is_read_without_running_code(tmp_path):
    def work():
        import numpy

        from ds_gradfix.utils.saved_files import Anything, read_untrusted

        torch.save({"lr": numpy.float64(0.125), "eps": numpy.float32(0.5), "other": numpy.ones(2)}, tmp_path / "it.pt")
        read = read_untrusted(tmp_path / "it.pt")
        return read["lr"], read["eps"], isinstance(read["other"], Anything)

    assert on_ranks(work, ranks=1) == (0.125, 0.5, True)
