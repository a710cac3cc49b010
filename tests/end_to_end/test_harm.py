"""What works on stock DeepSpeed works with the plugin: the same bits, no new error, no warning."""

import pytest
from harm import verdict
from harm.script import Script
from harm.search import draw_script
from harm.suite import SUITE
from harm.verdict import HARMED, NO_YARDSTICK, ONLY_STOCK_FAILS, RESCUED, judge

from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.versions import within

# Stock cannot run these scripts, with or without the NaN step. Each has the pinned releases and a part of the error.
STOCK_FAILS = {
    "bare-backward": [("<0.18.3", "no attribute 'scale'")],
    "badam": [("==0.13.5", "get_param_coordinator")],
    "channels_last": [(">=0.20.3", "stride")],
    "transposed": [(">=0.20.3", "stride")],
}
# The NaN step ruins these only on stock. The frozen weight's part of the swapped gradient keeps that NaN.
STOCK_IS_RUINED = {"nvme-frozen-nan": "<=0.18.9"}
# The live audit must leave out these checks. In every other script it judges them all.
NOT_JUDGED = {
    **dict.fromkeys(
        ("rprop", "adafactor", "schedule_free", "prodigy", "lion", "torchao_8bit", "bnb_8bit"), ("update",)
    ),
    "badam": ("update",),
    "sparse": ("update",),
    "bare-backward": ("gradient",),
    "nvme": ("weights",),
    "nvme-frozen": ("weights",),
}


@pytest.mark.harm
@pytest.mark.parametrize("name", SUITE)
def test_script(name, release, known_miss):
    kind, detail, not_judged = judge(SUITE[name])
    assert kind != HARMED, detail
    assert (kind == RESCUED) == (name in STOCK_IS_RUINED and within(release, STOCK_IS_RUINED[name]))
    rows = STOCK_FAILS.get(name.removesuffix("-nan"), ())
    errors = [error for releases, error in rows if within(release, releases)]
    assert all(error in detail for error in errors), detail
    assert kind != ONLY_STOCK_FAILS, f"the patched run has no stock run to be held to: {detail}"
    known_miss(bool(errors), f"stock stops too: {detail}")
    assert kind != NO_YARDSTICK, detail
    assert not_judged == NOT_JUDGED.get(name.removesuffix("-nan"), ())


@pytest.mark.harm
@pytest.mark.parametrize("seed", range(5))
def test_random_script(seed, release):
    kind, detail, _ = judge(draw_script(seed, release))
    assert kind != HARMED, detail


def unmoved_and_warnings(script, plugin):
    from harm import training

    training.switch_plugin(plugin)
    with training.captured_messages() as messages:
        run = training.ScriptRun(script)
        before = [weight.clone() for weight in run.weights()]
        run.train()
    names = [name for name, _ in run.model.named_parameters()]
    return {name for name, old, new in zip(names, before, run.weights()) if old.equal(new)}, messages


@pytest.mark.harm
def test_a_weight_with_new_data_goes_on_moving():
    script = Script(stage=0, habits=("move_data",))
    assert judge(script).kind != HARMED
    assert run_ranks(unmoved_and_warnings, script, verdict.PLUGIN, ranks=script.ranks, seconds=120)[0] == (set(), [])


@pytest.mark.harm
def test_an_unused_weight_stands_still_under_nvme_offload():
    script = Script(optimizer="sgd", stage=3, offload="nvme", ranks=1, habits=("spare_head",))
    assert judge(script).kind in (verdict.SAME, verdict.REPAIRED)  # A layer that moves would count as harm.


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (lambda torch, messages: torch.rand(1), "other bits"),
        (lambda torch, messages: messages.warn("planted"), "a false warning: planted"),
        (lambda torch, messages: __import__("warnings").warn("planted"), "a new warning: planted"),
    ],
)
def test_the_suite_sees_harm(plant, finding, monkeypatch):
    from ds_gradfix import messages
    from ds_gradfix.callbacks import ClipLimit
    from ds_gradfix.utils.lazy import torch

    monkeypatch.setattr(ClipLimit, "start", lambda self: plant(torch, messages))
    monkeypatch.setattr(
        verdict, "run_ranks", lambda *args, reusable, run=verdict.run_ranks, **options: run(*args, **options)
    )
    assert judge(Script(ranks=1))[:2] == (HARMED, finding)


@pytest.mark.parametrize(
    ("error_with_plugin", "expected"), [("planted", NO_YARDSTICK), ("another", HARMED), (None, ONLY_STOCK_FAILS)]
)
def test_a_crash_is_stocks_only_if_it_is_the_same_error(error_with_plugin, expected, monkeypatch):
    def run_with_planted_error(work, script, plugin, *, reusable, **options):
        def planted():
            if error := "planted" if plugin is None else error_with_plugin:
                raise RuntimeError(error)
            return work(script, plugin)

        return run_ranks(planted, **options)

    monkeypatch.setattr(verdict, "run_ranks", run_with_planted_error)
    assert judge(Script(ranks=1)).kind == expected
