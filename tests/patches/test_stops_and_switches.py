"""The table's stops and config switches, with rows that these tests define for real defects of DeepSpeed's."""

import copy
import json
from dataclasses import replace

import pytest
from helpers import build, on_ranks
from maintenance import matrix, measuring
from maintenance.results import Row, Stock
from row_proofs import assert_stop_is_right

import ds_gradfix
from ds_gradfix.cli import main
from ds_gradfix.errors import GradfixError
from ds_gradfix.patches import PATCHES
from ds_gradfix.patches.patch import EVERY_RELEASE, ConfigSwitch
from ds_gradfix.patches.table.rows import stop, switch
from ds_gradfix.plan import config_with_switches_off, plan
from ds_gradfix.run_info import Family, Feature, Run
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.settings import Settings
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios.optimizers import lamb_like
from ds_gradfix.verify.scenarios.scenario import measured
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


def stop_row(name, when, feature=None):
    return stop(
        name, "It goes wrong.", "Use AdamW.", releases=EVERY_RELEASE[0], runs="some", when=when, feature=feature
    )


def switch_row(name, turns_off, releases=EVERY_RELEASE[0]):
    return switch(name, "A sum is not reduced.", turns_off, releases=releases, runs="some")


NO_LAMB = stop_row("no-lamb", lambda run: "lamb" in run.optimizer and run.stage > 0)
OVERLAP = ConfigSwitch("zero_optimization.overlap_comm", only_with={"zero_optimization.stage": (1,)})
NO_OVERLAP = switch_row("no-overlap", OVERLAP, ">=0.13.0")
OVERLAPPING = Case(stage=1, accumulation=2, zero={"overlap_comm": True})
needs_overlap = pytest.mark.skipif(within(installed_release(), "<0.13.0"), reason="ZeRO-1 does not overlap yet")


@pytest.fixture
def add_rows(monkeypatch):
    """The rows take the place of the patches that deal with the same defects. Only fresh ranks see them."""

    def add(*rows):
        replaced = ("flat-shards", "routed-experts", "all-reduce-fetch")
        patches = (*(each for each in PATCHES if each.name not in replaced), *rows)
        monkeypatch.setattr("ds_gradfix.plan.PATCHES", patches)
        for module in ("patches", "runtime.lifecycle"):
            monkeypatch.setattr(f"ds_gradfix.{module}.PATCH_NAMES", [each.name for each in patches])

    return add


def lamb_scenario(stage):
    return measured("no-lamb", f"stage{stage}", lamb_like, Case(stage=stage), fresh_ranks=True)


@pytest.mark.parametrize(("stage", "is_stopped"), [(2, True), (0, False)])
def test_a_stop_raises_on_every_rank_where_stock_is_wrong(add_rows, stage, is_stopped):
    add_rows(NO_LAMB)
    assert assert_stop_is_right(lamb_scenario(stage)) == is_stopped


def test_a_stop_of_a_right_run_fails_its_proof(add_rows):
    add_rows(stop_row("no-lamb", lambda run: True))
    with pytest.raises(AssertionError, match="stock is right"):
        assert_stop_is_right(lamb_scenario(0))


def test_a_stop_gives_the_cause_the_change_and_the_way_out_and_the_matrix_knows_it(add_rows, release):
    add_rows(NO_LAMB)
    outcome = (scenario := lamb_scenario(2)).run({})
    assert outcome.rank_errors[0].text.endswith(
        f"This run would train wrongly on DeepSpeed {release} (no-lamb). It goes wrong. Use AdamW. "
        "The plugin stops such a run. To run it anyway, set disable=no-lamb."
    )
    for stock, verdict in ((Stock("wrong"), "stopped"), (Stock("hang"), "stopped"), (Stock("right"), "false alarm")):
        assert measuring.judge(scenario, outcome, stock) == verdict
        assert matrix.is_failure(Row(stock, "", verdict)) == (verdict == "false alarm")


def test_observe_only_says_that_it_would_stop(add_rows):
    add_rows(NO_LAMB)
    outcome = lamb_scenario(2).run({"observe": True})
    (warning,) = (text for text in outcome.warnings if "(no-lamb)" in text)
    assert outcome.verdict == "wrong" and "the plugin would stop this run" in warning


def test_a_stop_only_warns_on_an_untested_release_which_may_have_the_fix(add_rows):
    add_rows(NO_LAMB)
    for release, stops in (("0.18.9", True), ("0.99.0", False)):
        *_, decision = plan(release, Run(release, Family.ZERO12, stage=2, optimizer="lamb"), Settings())
        assert (decision.state, decision.stops, "stops" in decision.reason) == ("unsupported", stops, stops)


def test_a_stop_takes_no_precondition():
    with pytest.raises(ValueError, match="takes no precondition"):
        stop("sample", "", "Do this.", releases=">=0", runs="", when=bool, precondition="the run resumes")


def test_a_stop_that_is_met_in_mid_run_lets_no_step_pass_even_if_the_script_goes_on(add_rows):
    def work():
        ds_gradfix.apply()
        probe.train(engine := probe.build(Case(), probe.make_model((2,))), [1.0])
        engine._config.gradient_clipping = 100.0
        for _ in range(2):
            with pytest.raises(GradfixError, match="disable=no-clipping"):
                probe.train(engine, [1.0])
        return probe.read(engine).tolist()

    add_rows(stop_row("no-clipping", lambda run: run.clipping))
    assert run_ranks(work) == [[-1.0, -1.0]] * 2


@pytest.mark.parametrize("feature", [None, Feature.AMSGRAD])
def test_all_stages_of_a_pipeline_stop_together(add_rows, monkeypatch, feature):
    """Only the first stage shows the runtime feature, so the other learns of it at the first step."""

    def work():
        ds_gradfix.apply()
        trainee = None
        with pytest.raises(GradfixError, match="disable=no-pipeline"):
            (trainee := build(Case(stage=1, pipeline=2, accumulation=2))).step(0)
        return trainee and trainee.engine.global_steps

    def note_on_first_stage(engine):
        if probe.rank() == 0:
            engine.features.add(Feature.AMSGRAD)

    monkeypatch.setattr("ds_gradfix.compat.features.note_built", note_on_first_stage)
    add_rows(stop_row("no-pipeline", lambda run: run.pipeline, feature))
    assert run_ranks(work) == [None if feature is None else 0] * 2


def missed_last_micro_batch(case):
    """The second layer is used only in the first micro-batch, and each rank gives it another gradient."""
    engine = probe.build(case, probe.make_model((8,), (8,)))
    probe.train(engine, [2.0, 4.0 * probe.rank()], [2.0])
    return engine, -probe.read(engine), torch.tensor([2.0] * 8 + [1.0] * 8), case.tolerance


@needs_overlap
def test_a_switch_makes_the_run_right_and_says_so(add_rows):
    add_rows(NO_OVERLAP)
    scenario = measured("no-overlap", "zero1", missed_last_micro_batch, OVERLAPPING, fresh_ranks=True)
    for plugin in (None, {"disable": ["no-overlap"]}, {"observe": True}):
        assert scenario.run(plugin).verdict == "wrong"
    patched = scenario.run({"strict": True})
    assert (patched.problems, patched.reported, patched.findings) == ([], [], [])
    assert patched.warnings == [
        "The plugin has turned zero_optimization.overlap_comm off for this run (no-overlap). "
        "With it on: A sum is not reduced. To keep it on, set disable=no-overlap."
    ]


@needs_overlap
def test_a_switch_counts_as_a_repair_and_leaves_the_users_config_and_other_runs_alone(add_rows):
    def built(config):
        import deepspeed

        model = probe.make_model((8,))
        with captured_messages() as warnings:
            engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
        row = ds_gradfix.status(engine).patches["no-overlap"]
        return engine.zero_overlap_comm(), row.state, row.times_acted, len(warnings)

    def work():
        ds_gradfix.apply()
        config, path = OVERLAPPING.deepspeed_config(), scratch_folder() / "config.json"
        path.write_text(json.dumps(config))
        assert built(config) == built(str(path)) == (False, "active", 1, 1)
        assert config == OVERLAPPING.deepspeed_config()
        assert built(replace(OVERLAPPING, stage=2).deepspeed_config()) == (True, "not needed for this config", 0, 0)
        ds_gradfix.unapply()
        assert built(config)[0]

    add_rows(NO_OVERLAP)
    on_ranks(work, ranks=1)


@pytest.mark.skipif(within(installed_release(), "<0.14.3"), reason="this release lacks the key")
def test_a_switch_reaches_zero_init_which_reads_the_config_before_the_engine(add_rows):
    key = "stage3_use_all_reduce_for_fetch_params"

    def work(settings):
        import deepspeed

        ds_gradfix.apply(**settings)
        config = Case(stage=3, zero={key: True}).deepspeed_config()
        return deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32).use_all_reduce_for_fetch_params

    add_rows(switch_row("no-fetch", ConfigSwitch(f"zero_optimization.{key}")))
    assert [on_ranks(work, settings, ranks=1) for settings in ({}, {"disable": ["no-fetch"]})] == [False, True]


@pytest.mark.parametrize(
    ("turns_off", "config", "release", "expected"),
    [
        (ConfigSwitch("a.b"), {"a": {"b": True, "c": 1}}, "0.18.9", {"a": {"b": False, "c": 1}}),
        (ConfigSwitch("a.b"), {"a": {"b": True}}, "0.12.3", None),
        (ConfigSwitch("a.b"), {"a": {"b": "auto"}}, "0.18.9", None),
        (ConfigSwitch("a.b"), {}, "0.18.9", None),
        (ConfigSwitch("size", off=1), {"size": 8}, "0.18.9", {"size": 1}),
        (ConfigSwitch("a.b", on_by_default=True), {}, "0.18.9", {"a": {"b": False}}),
        (ConfigSwitch("a.b", on_by_default=True), {"a": True}, "0.18.9", None),
    ],
)
def test_what_a_switch_makes_of_a_config(add_rows, turns_off, config, release, expected):
    add_rows(switch_row("sample", turns_off, ">=0.13.0"))
    before = copy.deepcopy(config)
    assert config_with_switches_off(config, release, Settings) == (expected or before) and config == before


def test_check_predicts_a_stop_and_a_switch(add_rows, tmp_path, capsys):
    def check(config, *options):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        return main(["check", str(path), "--deepspeed", "0.20.4", *options]), capsys.readouterr().out

    add_rows(NO_LAMB, NO_OVERLAP)
    config = replace(OVERLAPPING, clip=1.0).deepspeed_config()
    code, output = check(config, "--json")
    rows = {each["name"]: each for each in json.loads(output)["defects"]}
    assert code == 0 and rows["no-overlap"]["repaired"] and "no-lamb" not in rows

    config["optimizer"] = {"type": "Lamb"}
    report = json.loads(check(config, "--json")[1])
    assert report["verdict"] == {"without_plugin": "wrong", "with_plugin": "stopped"}
    assert [each["name"] for each in report["defects"] if each["stops"] and each["outlook"] == "will"] == ["no-lamb"]
    code, output = check(config)
    assert code == 1 and "STOPPED" in output
    assert "Use AdamW. The plugin stops such a run. To run it anyway, set disable=no-lamb." in " ".join(output.split())
