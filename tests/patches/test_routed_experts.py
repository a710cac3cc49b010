"""Under ZeRO-1/2, the ranks may take any paths through the model, and the update is plain PyTorch's."""

import random
from dataclasses import replace

import paths
import pytest
from helpers import on_ranks
from paths import EVERY_LAYER
from rules import counting_collectives

from ds_gradfix.patches import _held_gradients
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios.streams import overlapping
from ds_gradfix.verify.streams.check import run_stream_trial
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

OVERLAP = {"overlap_comm": True}
CASES = {
    "zero2": Case(2),
    "zero2-accumulating": Case(2, accumulation=2, ranks=3, zero=OVERLAP),
    "zero2-offload": Case(2, offload=True, accumulation=3),
    "zero2-offload-single": Case(2, offload=True),
    "zero2-scattered": Case(2, zero={**OVERLAP, "contiguous_gradients": False}),
    "zero2-small-bucket": Case(2, zero={"reduce_bucket_size": 10}),
    "zero2-one-bucket": Case(2, zero={"reduce_bucket_size": 1000}),
    "zero2-wide-sums": Case(2, "fp16", accumulation=2, accumulation_dtype="fp32"),
    "zero1": Case(1, accumulation=2),
    "zero1-overlap": Case(1, accumulation=2, zero=OVERLAP),
    "zero1-wide-sums": Case(1, "fp16", accumulation=2, accumulation_dtype="fp32", zero=OVERLAP),
    "zero1-offload": Case(1, offload=True, accumulation=2, zero=OVERLAP),
}


def any_path(batch, rank):
    """It may be empty, and may run a layer several times."""
    chance = random.Random(10 * batch + rank)
    return chance.choices(EVERY_LAYER, k=chance.randrange(7))


def any_order_later(batch, rank):
    chance = random.Random(10 * batch + rank)
    return EVERY_LAYER if batch < 3 else chance.sample(EVERY_LAYER, chance.randrange(6))


PATHS = {
    "any": any_path,
    "any order, later": any_order_later,
    "a layer is idle at first": lambda batch, rank: (0, 1, 3, 4) if batch < 3 else any_path(batch, rank),
    "twice": lambda batch, rank: EVERY_LAYER * 2,
    "twice, later, on one rank": lambda batch, rank: EVERY_LAYER * (1 + (batch > 3 and rank == 1)),
}


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_update_is_plain_pytorchs(name, reentrant):
    def work():
        found = {}
        for room in (2**26, 200):  # The second holds little more than one weight.
            _held_gradients.MOST_BYTES = room
            for kind, path_of in PATHS.items():
                switch_plugin(AUDITED if room > 200 else {"audit_every": 0})
                with captured_messages() as warnings:
                    model = paths.train(case, path_of, reentrant).module
                error = paths.error_against_pytorch(case, path_of, model)
                if warnings or not error < (1e-5 if case.precision == "fp32" else 5e-3):
                    found[kind, room] = error, warnings
        return found

    case = replace(CASES[name], steps=5)
    assert run_ranks(work, ranks=case.ranks, seconds=120) == [{}] * case.ranks


AGREEING = {
    "every layer": lambda batch, rank: (3, 1, 4, 0, 2),
    "one idle layer": lambda batch, rank: (3, 1, 0, 2),
    "two tasks in turn": lambda batch, rank: (2, 0, 3 + batch % 2),
}


@pytest.mark.long
@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("stage", [1, 2])
def test_three_ranks_that_agree_keep_stocks_bits(stage, reentrant):
    def work(plugin):
        switch_plugin(plugin)
        case = Case(stage, ranks=3, steps=5, zero={"reduce_bucket_size": 100})
        return [paths.weights_of(paths.train(case, each, reentrant).module).tolist() for each in AGREEING.values()]

    assert on_ranks(work, {}, ranks=3) == on_ranks(work, None, ranks=3)


@pytest.mark.parametrize("reentrant", [None, True])
def test_a_backward_gains_collectives_only_if_a_parameter_is_unused(reentrant):
    def work(plugin):
        switch_plugin(plugin)
        totals = []
        for path in (EVERY_LAYER, EVERY_LAYER[1:]):
            engine = paths.train(Case(2, steps=5), lambda batch, rank, path=path: path, reentrant)
            loss = engine(paths.rows(engine, 0, 0), path)
            with counting_collectives() as counts:
                engine.backward(loss)
            totals.append(sum(counts.values()))
        return totals

    assert [ours - stock for ours, stock in zip(on_ranks(work, {}), on_ranks(work, None))] == [0, 2]


@pytest.mark.parametrize("reentrant", [None, True])
def test_what_waits_for_a_missing_layer_is_bounded(reentrant):
    def work():
        def path_of(batch, rank):
            return EVERY_LAYER[:-1] if batch and rank else EVERY_LAYER

        def count(param):
            whole = (each.grad for each in engine.parameters() if each.grad is not None)
            held.append(sum(each.nbytes for each in whole if each.untyped_storage().size() == each.nbytes))

        switch_plugin({})
        _held_gradients.MOST_BYTES, held = 200, []
        engine = paths.train(Case(2, steps=1), path_of, reentrant)
        for param in engine.parameters():
            param.register_post_accumulate_grad_hook(count)
        engine.backward(engine(paths.rows(engine, 1, 0), path_of(1, engine.global_rank)))
        return max(held)

    # Autograd has only just made one of those that are counted.
    assert max(run_ranks(work)) <= 200 + 4 * paths.WIDTH**2


def test_a_second_gradient_that_nothing_has_announced_is_an_error_that_names_the_way_round():
    def work():
        from torch.utils.checkpoint import checkpoint

        switch_plugin({})
        engine = paths.train(Case(2, steps=1), lambda batch, rank: EVERY_LAYER)
        x = paths.rows(engine, 0, 0)
        engine.backward(sum(checkpoint(engine, x, EVERY_LAYER, use_reentrant=True) for _ in range(2)))

    with pytest.raises(RanksFailed, match=r"reaches layers\.4\.\w+ a second time.*use_reentrant=False"):
        run_ranks(work)


needs_bare_backward = pytest.mark.skipif(within(installed_release(), "<0.18.3"), reason="stock raises")


@needs_bare_backward
def test_a_bare_backward_through_the_engine_may_take_any_path():
    def work():
        switch_plugin({})
        engine = paths.build(case, model := paths.make_model())
        for batch in range(case.steps):
            engine(paths.rows(model, batch, engine.global_rank), path_of(batch, engine.global_rank)).backward()
            engine.step()
        return paths.error_against_pytorch(case, path_of, model)

    case, path_of = Case(2, steps=5), lambda batch, rank: (0, *any_path(batch, rank))
    assert max(run_ranks(work)) < 1e-5


def test_a_layer_that_is_thawed_later_is_trained_on_whichever_rank_uses_it():
    def work():
        switch_plugin({})
        engine = paths.build(Case(2), model := paths.make_model())
        model.layers[0].requires_grad_(False)
        before = model.layers[0].weight.clone()
        for batch in range(3):
            path = EVERY_LAYER[engine.global_rank * bool(batch) :]
            engine.backward(engine(paths.rows(model, batch, 0), path)), engine.step()
            model.layers[0].requires_grad_(True)
        return not torch.equal(before, model.layers[0].weight), paths.weights_of(model).tolist()

    first, second = run_ranks(work)
    assert first == second and first[0]


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [
        overlapping(unused="random", routed=True, accumulation=2),
        overlapping({"contiguous_gradients": False}, unused="random", ranks=3),
        overlapping(unused="random", offload=True, accumulation=2),
        overlapping(loss="twice", checkpointing="reentrant"),
    ],
    ids=["routed", "scattered", "offload", "twice"],
)
def test_no_stream_races_with_the_gradients_that_wait(case):
    assert run_stream_trial(case, {}).problems == []
