"""A crash that stays is DeepSpeed's own exception, with the cause and the way round it as a note."""

import ast
import logging
import signal
import time
from dataclasses import replace

import pytest
from helpers import on_ranks, train
from packaging.version import Version

import ds_gradfix
from ds_gradfix.journal.report import Summary, rows_of
from ds_gradfix.patches import CRASHES, PATCH_NAMES
from ds_gradfix.run_info import Family, Framework, Run
from ds_gradfix.runtime import crashes
from ds_gradfix.runtime.announcing import describe_changes
from ds_gradfix.runtime.status import PatchStatus, Status, installed_release
from ds_gradfix.settings import Settings
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.checkpoints import save_universal
from ds_gradfix.verify.scenarios import FAMILIES
from ds_gradfix.verify.scenarios.loading import resumed_adam
from ds_gradfix.versions import LibraryVersions
from ds_gradfix.versions import tested_releases as known_releases

pytestmark = pytest.mark.any_release

ROWS = {each.patch.name: each for each in CRASHES}
BF16 = FAMILIES["bf16-optimizer"]
EMPTY = Case(3, empty_param=True, steps=1)


def trains(case):
    return lambda folder: train(case)


def loads(case, saved_ranks=None, **arguments):
    def work(folder):
        engine = train(case).engine
        ranks = torch.distributed.get_world_size()
        if saved_ranks in (None, ranks):
            engine.save_checkpoint(str(folder))
        if saved_ranks != ranks:
            engine.load_checkpoint(str(folder), **arguments)

    work.saved_ranks = saved_ranks
    return work


def through_frozen_engine(stage, call=lambda engine, x: engine(x)):
    def work(folder):
        import deepspeed

        engine, frozen = probe.build(Case(2), probe.make_model((4,))), torch.nn.Linear(1, 1).requires_grad_(False)
        frozen.weight.fill_(3)
        frozen = deepspeed.initialize(model=frozen, config=Case(stage, accumulation=4).deepspeed_config())[0]
        engine.backward(call(frozen, engine([1.0]).view(1, 1)).sum())
        engine.step()
        assert probe.read(engine).tolist() == [-3] * 4

    return work


def converts(case):
    return lambda folder: save_universal(train(replace(case, optimizer="adam")).engine, folder)


def trains_with_norm(folder):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 8))
    zero = {"stage3_prefetch_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    engine = probe.build(Case(3, autocast="bf16", zero=zero), model)
    for _ in range(4):
        engine.backward(engine(torch.ones(2, 8)).sum())
        engine.step()


def offloads_half(folder):
    model, case = probe.make_model((4,)), Case(3, zero={"offload_optimizer": {"device": "cpu", "ratio": 0.5}})
    with probe.cpu_adam() as adam:
        probe.build(case, model, adam(model.parameters()))


ONE_STEP, MOE = Case(steps=1), Case(steps=1, experts=2)
IMMEDIATE = {"bf16": {"enabled": True, "immediate_grad_update": True}}


def compiles(how):
    def work(folder):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        model[0] = how(model[0])
        probe.build(Case(3), model)(torch.ones(2))

    return work


RUNS = {
    "empty-gather": trains(EMPTY),
    "empty-partition": trains(replace(EMPTY, stage=2)),
    "compiled-first": compiles(lambda layer: torch.compile(layer, backend="eager")),
    "second-engine": through_frozen_engine(0),
    "autocast-gather": trains_with_norm,
    "immediate-update": trains(replace(BF16, config=IMMEDIATE)),
    "moe-bf16": trains(replace(BF16, experts=2)),
    "partial-offload-cuda": offloads_half,
    "moe-resume": loads(MOE),
    "module-only-fp32": loads(ONE_STEP, load_module_only=True),
    "missing-shard": loads(replace(ONE_STEP, stage=3), saved_ranks=1),
    "other-world-size": loads(replace(ONE_STEP, stage=2), saved_ranks=3),
    "universal-state": lambda folder: resumed_adam(Case(2, offload=True, load="universal")),
    "convert-groups": converts(Case(3, groups=2)),
    "convert-bf16": converts(BF16),
}
WAYS_ROUND = [
    ("second-engine", through_frozen_engine(0, lambda engine, x: engine.module(x))),
    ("second-engine", through_frozen_engine(3, lambda engine, x: engine.module(x))),
    ("moe-bf16", trains(Case(2, "bf16", experts=2))),
    ("moe-resume", loads(MOE, load_optimizer_states=False)),
    ("module-only-fp32", loads(ONE_STEP, load_optimizer_states=False, load_lr_scheduler_states=False)),
    ("convert-bf16", converts(Case(2, "bf16"))),
]


def is_on_release(name):
    return ROWS[name].patch.affects[0].covers(installed_release())


def is_over(name):
    last = max(filter(ROWS[name].patch.affects[0].covers, known_releases()), key=Version)
    return Version(Version(installed_release()).base_version) > Version(last) and not is_on_release(name)


class CaughtError(Exception):
    """It carries the facts out of a rank, and ends the ranks that wait for this one."""


def crash_of(work, plugin, folder):
    """Returns the type, the message and the notes of the error that the first rank meets, or None."""

    def on_rank():
        switch_plugin(plugin)
        try:
            work(folder)
        except Exception as error:
            if torch.distributed.get_rank() == 0 and getattr(work, "saved_ranks", None) == 1:
                time.sleep(20)  # Only the other rank lacks its shard. Its error must come first, and ends this wait.
            raise CaughtError((type(error).__name__, str(error), getattr(error, "__notes__", []))) from None

    folder.mkdir()
    if getattr(work, "saved_ranks", None):
        run_ranks(work, folder, ranks=work.saved_ranks)
    try:
        run_ranks(on_rank)
    except RanksFailed as failure:
        first = next(iter(failure.errors.values()))
        assert "CaughtError: " in first, first
        kind, text, notes = ast.literal_eval(first.rpartition("CaughtError: ")[2])
        return kind, text.replace(str(folder), ""), notes
    return None


def test_each_row_has_a_run_and_a_name_of_its_own():
    assert list(RUNS) == [each.patch.name for each in CRASHES] and not set(RUNS) & set(PATCH_NAMES)


@pytest.mark.parametrize("name", list(filter(is_on_release, ROWS)))
def test_stock_is_wrong_with_this_error_and_the_plugin_adds_only_the_note(name, tmp_path):
    stock, patched = (crash_of(RUNS[name], plugin, tmp_path / str(plugin is None)) for plugin in (None, {}))
    patch = ROWS[name].patch
    notes = [f"[ds_gradfix] {patch.summary} {patch.workaround} ({name})"] if ROWS[name].raised_in else []
    assert stock is not None and patched == (*stock[:2], notes)


@pytest.mark.parametrize("name", list(filter(is_over, ROWS)))
def test_later_releases_do_not_have_it(name, tmp_path):
    assert crash_of(RUNS[name], None, tmp_path / "stock") is None


@pytest.mark.parametrize("work", [pytest.param(work, id=name) for name, work in WAYS_ROUND if is_on_release(name)])
def test_the_way_round_works(work, tmp_path):
    assert crash_of(work, {}, tmp_path / "patched") is None


def test_before_python_3_11_the_note_is_also_logged():
    def work():
        crashes.PRINTS_NOTES = False
        ds_gradfix.apply(observe=True)
        with captured_messages(logging.ERROR) as logged, pytest.raises((RuntimeError, ValueError)) as caught:
            train(EMPTY)
        return logged, caught.value.__notes__

    (line,), (note,) = on_ranks(work)
    assert note == f"[ds_gradfix] {line}" and line.endswith("(empty-gather)")


@pytest.mark.parametrize("source", ["model", "signal handler"])
def test_the_scripts_own_exception_is_not_touched_however_alike_it_is(source):
    def wait(*arguments):
        torch.cat([])

    def work():
        ds_gradfix.apply()
        signal.signal(signal.SIGUSR2, wait)
        model = probe.make_model((4,))
        model.register_forward_pre_hook(wait if source == "model" else lambda *_: signal.raise_signal(signal.SIGUSR2))
        with pytest.raises((RuntimeError, ValueError), match=ROWS["empty-gather"].error) as caught:
            probe.build(Case(3), model)([1.0])
        return vars(caught.value)

    assert on_ranks(work, ranks=1) == {}


def test_a_repaired_crash_is_called_a_crash():
    run = Run("0.18.5", Family.ZERO12, stage=2, framework=Framework(True, LibraryVersions("5.1.0", "1.12.0")))
    for observe, start in ((False, "Crash prevented: Trainer"), (True, "This run will crash: Trainer")):
        assert any(line.startswith(start) for line in describe_changes(run, Settings(observe=observe)))
    remark, acted = "Without bucket-dtype, this run could have crashed or hung.", {"bucket-dtype": 2, "fp32-clip": 1}
    patches = {name: PatchStatus("active", name, times) for name, times in acted.items()}
    assert remark in repr(Status("1", "0.17.6", True, Settings(), patches))
    assert ("", remark) in rows_of(Summary("path", "run", repairs=acted))
