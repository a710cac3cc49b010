"""last_step(), status(), the monitors and the start-up block."""

import csv
import dataclasses
import logging
import math

import pytest
from helpers import build, on_ranks, train

import ds_gradfix
from ds_gradfix.run_info import Family, Run
from ds_gradfix.runtime.announcing import describe_changes
from ds_gradfix.settings import Settings
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import LOSS_SCALE, Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES

pytestmark = pytest.mark.any_release


def test_last_step_holds_plain_numbers():
    def work():
        ds_gradfix.apply(grad_norm="pre_clip")
        trainee = build(Case(stage=2, precision="fp16", scale_window=100, clip=CLIP, fault=InjectedFault(math.inf)))
        records, norms = [ds_gradfix.last_step(trainee.engine)], []
        for step in range(3):
            trainee.step(step)
            records.append(ds_gradfix.last_step(trainee.engine))
            norms.append(trainee.engine.get_global_grad_norm())
        return records, norms, ds_gradfix.status().to_dict()

    (nothing, *records), norms, status = on_ranks(work)
    assert nothing is None
    assert [(each.step, each.skipped, each.loss_scale) for each in records] == [
        (1, False, LOSS_SCALE),
        (2, True, LOSS_SCALE),
        (3, False, LOSS_SCALE / 2),
    ]
    assert norms == [each.grad_norm_pre_clip for each in records] and norms[0] > 5 * CLIP
    assert [each.grad_norm_post_clip for each in records] == pytest.approx([CLIP, math.inf, CLIP], rel=1e-4)
    assert list(map(type, dataclasses.astuple(records[0]))) == [int, float, float, float, bool, float, type(None)]
    assert status["patches"]["nonfinite-skip"]["times_acted"] == 0  # Stock skips an overflow too.
    assert status["patches"]["init-step"]["state"] in ("not needed for this config", "active")


@pytest.mark.parametrize("family", ["zero2", "pipeline"])
def test_deepspeed_monitors_get_the_keys(family, tmp_path):
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    case = dataclasses.replace(FAMILIES[family], clip=CLIP, fault=InjectedFault(math.nan), config=monitor)
    on_ranks(lambda: ds_gradfix.apply() or train(case).engine.global_steps)

    def column(key):
        with open(tmp_path / "job" / f"Train_Samples_{key}.csv") as file:
            return [float(row[1]) for row in list(csv.reader(file))[1:]]

    assert column("skipped_steps") == [0, 1, 1]
    assert column("grad_norm_post_clip") == pytest.approx([CLIP, math.inf, CLIP], rel=1e-4)
    assert min(column("grad_norm_pre_clip")) > 5 * CLIP


def test_a_healthy_run_prints_one_block_and_one_line_from_one_rank():
    def work():
        ds_gradfix.apply()
        with captured_messages(logging.DEBUG) as texts:
            train(Case(stage=2, precision="bf16", clip=CLIP, steps=25))
        return texts

    (block, line), others = run_ranks(work)
    assert line.startswith("Audit of the first 3 updates: no fault found.")
    assert others == [] and block.splitlines()[0].endswith(": ZeRO-2, bf16") and f"clip limit: {CLIP}" in block
    assert "grad_norm is the norm after clipping. (post-clip-norm)" in block and "nonfinite-skip" not in block


def changes_in(settings, **facts):
    run = Run(
        "0.17.6",
        Family.ZERO12,
        **{"stage": 2, "precision": "bf16", "overlap_comm": True, **facts},
        accumulation_precision="bf16",
    )
    return list(describe_changes(run, Settings(**settings)))


def test_the_block_names_what_surely_changes_and_no_patch_that_is_merely_armed():
    assert changes_in({}) == ["grad_norm is the norm after clipping. (post-clip-norm)"]
    _, repair = changes_in({}, accumulation_steps=4)
    assert repair.startswith("Repaired: ") and repair.endswith("(zero2-accumulation)")
    assert changes_in({"grad_norm": "pre_clip", "disable": ("zero2-accumulation",)}, accumulation_steps=4) == [
        "grad_norm is the norm before clipping. (post-clip-norm)"
    ]


def test_under_observe_the_block_says_what_would_change():
    headline, norm, repair = changes_in({"observe": True}, accumulation_steps=4)
    assert headline == "observe is on, so nothing is changed." and norm.startswith("grad_norm would be")
    assert repair.startswith("Would be repaired: ") and repair.endswith("(zero2-accumulation)")


def test_the_summary_of_status_names_only_the_patches_that_have_acted():
    def work():
        ds_gradfix.apply()
        trainee = train(Case(steps=1, ranks=1, fault=InjectedFault(math.nan, rank=0)))
        before = str(ds_gradfix.status())
        trainee.step(1)
        return before, str(ds_gradfix.status()), ds_gradfix.status().table()

    before, after, table = on_ranks(work, ranks=1)
    assert "No repair is known to have changed" in before and "nonfinite-skip" not in before
    assert "Made a difference: nonfinite-skip (1x)." in after and "frozen-params" not in after
    assert "frozen-params" in table


@pytest.mark.parametrize("family", FAMILIES)
def test_a_skipped_step_leaves_the_optimizer_state_untouched(family):
    def work():
        import torch

        def state():
            values = [value for each in trainee.adapter.inner.state.values() for value in each.values()]
            return torch.cat([torch.as_tensor(value).flatten().float() for value in values])

        ds_gradfix.apply()
        trainee = train(case)
        before = state()
        trainee.step(1)
        return torch.equal(before, state()) and bool(before.any()) and not trainee.engine.was_step_applied()

    case = dataclasses.replace(FAMILIES[family], optimizer="adam", steps=1, fault=InjectedFault(math.nan))
    assert all(run_ranks(work, ranks=case.ranks))


def test_fairscale_follows_the_same_rule():
    def work():
        import torch

        ds_gradfix.apply()
        from fairscale.nn import FullyShardedDataParallel

        layer = torch.nn.Linear(1, 2)
        layer.weight.data, layer.bias.data = torch.ones(1), torch.ones(2)
        fsdp = FullyShardedDataParallel(layer, flatten_parameters=False, compute_device=torch.device("cpu"))
        layer.weight.grad, layer.bias.main_grad = torch.ones(1), torch.ones(2)
        layer.weight.requires_grad_(False)
        patched = [len(param) for param in fsdp.params_with_grad]
        ds_gradfix.unapply()
        return patched, [len(param) for param in fsdp.params_with_grad]

    assert on_ranks(work, ranks=1) == ([2], [1])
