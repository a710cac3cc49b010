"""A script's own clipping takes effect, or stops the run."""

import math
import re
from dataclasses import replace

import pytest
import torch
from helpers import on_ranks
from script_loops import CASES, start
from torch.nn.utils import clip_grad_norm_  # As in many scripts, the name is bound before the plugin is on.

import ds_gradfix
from ds_gradfix.utils import rendezvous
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages
from ds_gradfix.verify.harness.ranks import from_all_ranks
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


def clipped(case, clip, plugin=AUDITED):
    """Each of two steps has a gradient of norm 10. Returns the size of the mean update, and the warnings."""
    with captured_messages() as warnings:
        engine, _ = start(case, plugin)
        for _ in range(2 * case.accumulation):
            engine.backward(engine([3.0, 4.0]))
            clip(engine)
            engine.step()
    return float(probe.read(engine).norm()) / 2, from_all_ranks(warnings)[0]


def to(limit, **options):
    return lambda engine: clip_grad_norm_(engine.parameters(), limit, **options)


def test_the_lowest_limit_that_the_user_has_named_holds(release):
    def work():
        for name, case in CASES.items():
            if case.stage and not (name == "bf16-optimizer" and within(release, ">=0.17.6,<0.18.5")):
                assert clipped(replace(case, accumulation=2), to(0.5)) == (pytest.approx(0.5, rel=0.02), []), name
        assert clipped(Case(2, clip=2.0), to(0.5)) == (pytest.approx(0.5), [])
        assert clipped(Case(2, clip=0.5), to(2.0)) == (pytest.approx(0.5), [])
        only_once = lambda engine: engine.global_steps or to(2.0)(engine)  # noqa: E731
        assert clipped(Case(3), only_once) == (pytest.approx(6), [])
        too_early = lambda engine: engine.is_gradient_accumulation_boundary() or to(0.5)(engine)  # noqa: E731
        assert clipped(Case(2, accumulation=2), too_early) == (10, [])
        for case, limit in ((Case(2, clip=0.3), 0.3), (Case(1, accumulation=2), math.inf), (Case(), 0.3), (Case(2), 0)):
            assert clipped(case, to(limit)) == clipped(case, to(limit), None)

    on_ranks(work, seconds=120)


def test_a_gradient_that_is_set_after_the_clip_stops_the_run_only_if_the_clip_would_have_acted(release):
    def halving(before, after=0):
        def edit(engine):
            from deepspeed import utils

            to(before)(engine)
            for param in engine.parameters():
                utils.safe_set_full_grad(param, utils.safe_get_full_grad(param) / 2)
            to(after)(engine)

        return edit

    def doubling(engine):
        from deepspeed import utils

        to(11.0)(engine)
        for param in engine.parameters():
            utils.safe_set_full_grad(param, 2 * utils.safe_get_full_grad(param))

    def work():
        for case in (Case(1, "fp16"), Case(2), Case(3), Case(3, offload=True)):
            assert clipped(case, doubling) == (pytest.approx(20, rel=1e-3), []), case
            with pytest.raises(ds_gradfix.GradfixError, match=r"norm 10 to 8, .* disable=ignored-clipping"):
                clipped(case, halving(8.0))
        adds_more = lambda it: (to(11.0)(it), it.backward(it([9.0, 12.0])), halving(0)(it))  # noqa: E731
        assert clipped(Case(2), adds_more) == (pytest.approx(20), [])
        assert clipped(Case(2), halving(11.0, 0.5)) == (pytest.approx(0.5), [])
        with pytest.raises(ds_gradfix.GradfixError, match=r"norm 10 to 0.5, "):
            clipped(Case(2), halving(0.5, 0.5))
        assert clipped(Case(2, clip=0.5), halving(0.5)) == (pytest.approx(0.5), [])

    if within(release, "<0.15.3"):
        pytest.skip("DeepSpeed has no safe_set_full_grad yet")
    on_ranks(work, seconds=120)


def test_a_gradient_that_one_rank_sets_alone_leaves_all_ranks_with_one_limit(release):
    def write_on(*ranks):
        def edit(engine):
            from deepspeed import utils

            to(0.5)(engine)
            for param in engine.parameters() if engine.global_rank in ranks else ():
                utils.safe_set_local_grad(param, utils.safe_get_local_grad(param))

        return edit

    def work():
        rendezvous.PATIENCE_SECONDS = 1
        assert clipped(Case(3), write_on(0)) == (pytest.approx(0.5), [])
        engine, _ = start(Case(3))
        with pytest.raises(ds_gradfix.GradfixError, match="disable=ignored-clipping"):
            for edit in (write_on(0), write_on(), write_on(0, 1)):
                engine.backward(engine([3.0, 4.0])), edit(engine), engine.step()
        assert engine.global_steps == 2

    if within(release, "<0.15.3"):
        pytest.skip("DeepSpeed has no safe_set_local_grad yet")
    on_ranks(work, seconds=120)


@pytest.mark.long
def test_clipping_that_deepspeed_cannot_do_stops_only_where_it_would_act():
    def one_layer(engine):
        clip_grad_norm_(engine.module.layers[0].weight, 0.5)

    def work():
        for clip in (one_layer, to(0.5, norm_type=math.inf)):
            with pytest.raises(ds_gradfix.GradfixError, match="disable=ignored-clipping"):
                clipped(Case(2), clip)
        size, (warning,) = clipped(Case(2), one_layer, {"observe": True})
        assert size == 10 and "the plugin would stop this run" in warning
        # Clipped to 1, the layers' gradients have the norms 0.6 and 0.8, and the largest element is 0.4.
        for case in (Case(2, "fp16", clip=1.0), Case(3, clip=1.0, offload=True), Case(3, clip=1.0, accumulation=2)):
            for clip, size in ((one_layer, 0.6), (to(0.3, norm_type=math.inf), 0.4), (to(2.0, norm_type=1), 2.8)):
                with pytest.raises(ds_gradfix.GradfixError, match="disable=ignored-clipping") as stop:
                    clipped(case, clip)
                assert float(re.search(r"would apply (\S+)\. ", str(stop.value))[1]) == pytest.approx(size, rel=0.01)
        for clip in (to(0.5, norm_type=math.inf), lambda engine: engine.global_rank and one_layer(engine)):
            assert clipped(Case(2, clip=1.0), clip) == (pytest.approx(1), [])
        assert clipped(Case(2, clip=0.8), one_layer) == (pytest.approx(0.8), [])
        assert clipped(Case(2), lambda engine: (one_layer(engine), to(0.5)(engine))) == (pytest.approx(0.5), [])
        loose = lambda engine: clip_grad_norm_(engine.module.layers[0].weight, 11.0)  # noqa: E731
        for clip in (loose, to(1e9, norm_type=math.inf), to(1e9, norm_type=1)):
            assert clipped(Case(2), clip) == (10, [])
        in_mid_step = lambda it: it.is_gradient_accumulation_boundary() or to(1e9, norm_type=math.inf)(it)  # noqa: E731
        assert clipped(Case(2, accumulation=2), in_mid_step) == (10, [])
        assert clipped(Case(), one_layer) == clipped(Case(), one_layer, None)
        (other := torch.nn.Parameter(torch.zeros(1))).grad = torch.ones(1)
        assert clipped(Case(2), lambda engine: clip_grad_norm_(iter([other]), 0.25)) == (10, [])
        assert float(other.grad) == pytest.approx(0.25, rel=1e-4)

    on_ranks(work)


def test_the_configs_limit_holds_at_any_loss_scale():
    def work():
        for scale in (1, 2, 128):
            case = Case(precision="fp16", clip=0.5, config={"fp16": {"enabled": True, "loss_scale": scale}})
            assert clipped(case, lambda engine: None) == (pytest.approx(0.5, rel=2e-3), [])

    on_ranks(work)


def test_other_ways_to_name_all_parameters():
    def by_groups(engine):
        clip_grad_norm_([param for group in engine.optimizer.param_groups for param in group["params"]], 0.5)

    def by_gradient(engine):
        clip_grad_norm_([param for param in engine.parameters() if param.grad is not None], 0.5)

    def work():
        assert clipped(Case(2), by_gradient) == (pytest.approx(0.5), [])  # It needs the only engine of its process.
        for case in (Case(1), Case(2, offload=True)):
            assert clipped(case, by_groups) == (pytest.approx(0.5), []), case

    on_ranks(work, seconds=120)
    assert on_ranks(lambda: clipped(Case(3), by_groups)) == (pytest.approx(0.5), [])  # Its groups are empty.
    assert on_ranks(lambda: clipped(Case(2), lambda engine: clip_grad_norm_([], 0.5))) == (10, [])


def test_the_audit_sees_the_fault_once_the_patch_is_off():
    def work():
        _, (unclipped,) = clipped(Case(2), to(0.5), {"disable": ["script-clipping"]})
        assert "was given 0.5, but a gradient of norm 10 was applied" in unclipped and "script-clipping" in unclipped

    on_ranks(work)
