"""These tests run the real 1-bit optimizers, with real compression, through the freeze of their variance."""

import math
from types import SimpleNamespace

import pytest

from ds_gradfix.compat.optimizers.onebit import OnebitOptimizer
from ds_gradfix.patches.onebit_variance import EARLIEST_FREEZE, FLOOR, PATCH
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import PATCHED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay.case import InjectedFault
from ds_gradfix.verify.scenarios.onebit import LARGEST_MOVE, onebit_case, problems_of
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

RELEASE = installed_release()
HAS_ONEBIT = within(RELEASE, *PATCH.releases)
needs_onebit = pytest.mark.skipif(not HAS_ONEBIT, reason="this release has no 1-bit optimizers")

ADAM, ZERO_ONE, LAMB = "OneBitAdam", "ZeroOneAdam", "OneBitLamb"
WITHOUT_PATCH = {"disable": [PATCH.name]}
FREEZE = EARLIEST_FREEZE - 1  # This is in engine steps. The optimizer also counts its set-up step.


def build(case, plugin):
    from ds_gradfix.verify.replay.onebit import OnebitTrainee

    switch_plugin(plugin)
    return OnebitTrainee(case)


def variance_of(trainee):
    return torch.cat([each.values.flatten() for each in OnebitOptimizer(trainee.adapter).variances()])


def train(case, plugin=PATCHED, resume_at=None, then=PATCHED):
    """Returns one result for each rank. After a resume, its history covers the second engine alone."""

    def work():
        seen = SimpleNamespace()
        with captured_messages() as seen.messages:
            trainee = build(case, plugin)
            if resume_at is not None:
                trainee.train_to(resume_at)
                trainee.engine.save_checkpoint(str(scratch_folder()))
                torch.distributed.barrier()
                seen.saved_variance = variance_of(trainee)
                seen.saved_bytes = b"".join(path.read_bytes() for path in scratch_folder().rglob("*.pt"))
                seen.messages.clear()
                trainee = build(case, then)
                trainee.engine.load_checkpoint(str(scratch_folder()))
            seen.history = trainee.train_to(case.steps)
        seen.variance, seen.weights = variance_of(trainee), trainee.weights()
        seen.frozen = OnebitOptimizer(trainee.adapter).frozen
        return seen

    return run_ranks(work, ranks=case.ranks)


def assert_healthy(ranks, skips=0):
    assert problems_of([each.history for each in ranks], skips) == []


def test_the_declared_releases_are_those_with_the_optimizers():
    def work():
        import deepspeed.runtime.config

        return "onebitadam" in deepspeed.runtime.config.DEEPSPEED_OPTIMIZERS

    assert run_ranks(work, ranks=1) == [HAS_ONEBIT]


@needs_onebit
class TestFreeze:
    @pytest.mark.parametrize(("optimizer", "ranks"), [(ADAM, 3), (LAMB, 2)])
    def test_an_early_freeze_is_postponed_floored_and_explained_once(self, optimizer, ranks):
        case = onebit_case(optimizer, 2, ranks=ranks)
        first, *others = train(case)
        assert_healthy([first, *others])
        assert first.history.compressions == case.steps - FREEZE
        assert first.variance.min() > 0
        (message,) = first.messages
        for part in (
            f"step {EARLIEST_FREEZE}.",
            "freeze_step was moved from 2",
            "1% of the mean",
            "Choose freeze_step",
        ):
            assert part in message
        assert not any(each.messages for each in others)

    def test_a_later_freeze_stays_and_only_low_variances_change(self):
        case = onebit_case(ADAM, 60, steps=59)
        (patched, _), (stock, _) = train(case), train(case, WITHOUT_PATCH)
        assert patched.frozen and stock.frozen
        assert patched.history.digests == stock.history.digests
        floor = float(patched.variance.min())
        assert floor == pytest.approx(FLOOR * float(stock.variance.mean()), rel=0.05)
        assert torch.equal(patched.variance, stock.variance.clamp(min=floor))
        (message,) = patched.messages
        assert f"{int((stock.variance < floor).sum())} of {len(stock.variance)} coordinates" in message
        assert "moved" not in message

    def test_a_run_with_an_even_variance_is_untouched(self):
        def work(plugin):
            trainee = build(onebit_case(ADAM, EARLIEST_FREEZE), plugin)
            params = list(trainee.model.parameters())
            trainee.model.forward = lambda tokens: sum((each * torch.randn(each.shape)).sum() for each in params)
            with captured_messages() as messages:
                return trainee.train_to(FREEZE + 5), messages

        (patched, messages), (stock, _) = (run_ranks(work, plugin)[0] for plugin in (PATCHED, WITHOUT_PATCH))
        assert patched.compressions == 5
        assert patched.digests == stock.digests
        assert messages == []

    def test_masked_weights_need_no_floor(self):
        def work():
            trainee = build(onebit_case(ADAM, EARLIEST_FREEZE), PATCHED)
            trainee.train_to(FREEZE - 1)
            used = variance_of(trainee) > 0
            trainee.engine.basic_optimizer.param_groups[0]["exp_avg_mask"] = used.float()
            return trainee.train_to(FREEZE + 5), variance_of(trainee)[~used]

        history, masked = run_ranks(work)[0]
        assert max(history.largest_moves) < LARGEST_MOVE
        assert len(masked) and not masked.any()

    def test_a_layer_may_thaw_after_the_freeze(self):
        def work():
            trainee = build(onebit_case(ADAM, EARLIEST_FREEZE, steps=80), PATCHED)
            trainee.model.embedding.requires_grad_(False)
            trainee.train_to(FREEZE + 2)
            trainee.model.embedding.requires_grad_(True)
            return trainee.train_to(80)

        assert problems_of(run_ranks(work)) == []

    def test_fp32(self):
        ranks = train(onebit_case(ADAM, 2, precision="fp32"))
        assert_healthy(ranks)
        assert ranks[0].frozen and len(ranks[0].messages) == 1

    def test_accumulation(self):
        case = onebit_case(ADAM, 2, accumulation=2)
        ranks = train(case)
        assert_healthy(ranks)
        assert ranks[0].history.compressions == case.steps - FREEZE

    @pytest.mark.parametrize("optimizer", [ADAM, LAMB])
    def test_an_overflow_on_one_rank_costs_every_rank_one_step(self, optimizer):
        case = onebit_case(optimizer, 2, fault=InjectedFault(math.inf, step=FREEZE + 3))
        ranks = train(case)
        assert_healthy(ranks, skips=1)
        assert [step for step, move in enumerate(ranks[0].history.largest_moves) if not move] == [case.fault.step]


@needs_onebit
class TestResume:
    @pytest.mark.parametrize(("optimizer", "empty_param"), [(ADAM, False), (LAMB, True)])
    def test_after_the_freeze_nothing_is_changed_or_said_again(self, optimizer, empty_param):
        case = onebit_case(optimizer, 2, empty_param=empty_param)
        ranks = train(case, resume_at=FREEZE + 5)
        assert_healthy(ranks)
        assert ranks[0].history.compressions == case.steps - FREEZE - 5
        assert torch.equal(ranks[0].variance, ranks[0].saved_variance)
        assert ranks[0].messages == []

    def test_while_the_freeze_is_postponed_the_warm_up_goes_on(self):
        case = onebit_case(ADAM, 2)
        ranks = train(case, resume_at=20)
        assert_healthy(ranks)
        assert ranks[0].history.compressions == case.steps - FREEZE
        assert len(ranks[0].messages) == 1

    def test_stock_loads_a_checkpoint_of_the_freeze_with_its_floor(self):
        first, second = train(onebit_case(ADAM, 2), resume_at=FREEZE, then=None)
        assert b"gradfix" not in first.saved_bytes and b"exp_avg_sq" in first.saved_bytes
        assert first.frozen and first.variance.min() > 0
        assert max(first.history.largest_moves) < LARGEST_MOVE
        assert first.history.digests == second.history.digests

    @pytest.mark.parametrize("optimizer", [ADAM, LAMB])
    def test_a_stock_checkpoint_of_the_freeze_gets_a_floor(self, optimizer):
        # Where stock never takes a step, it has no freeze to save.
        saver = WITHOUT_PATCH if within(RELEASE, ">=0.17.6,<=0.18.1") else None
        ranks = train(onebit_case(optimizer, EARLIEST_FREEZE), saver, resume_at=FREEZE)
        assert_healthy(ranks)
        assert ranks[0].saved_variance.min() == 0 < ranks[0].variance.min()
        *rescaled, floored = ranks[0].messages
        assert "1% of the mean" in floored
        expected = ["does not scale the loss"] if within(RELEASE, ">=0.18.3") else []
        assert len(rescaled) == len(expected) and all(part in text for part, text in zip(expected, rescaled))


@needs_onebit
class TestZeroOneAdam:
    """After its freeze each rank takes a step of its own and undoes it, so ranks agree only up to rounding."""

    def test_through_the_freeze(self):
        first, second = train(onebit_case(ZERO_ONE, 2))
        assert first.frozen and problems_of([first.history]) == []
        assert torch.equal(first.variance, second.variance)
        torch.testing.assert_close(first.weights, second.weights)
        (message,) = first.messages
        assert "var_freeze_step was moved from 2" in message and "Choose var_update_scaler" in message

    def test_ranks_learn_one_variance_after_a_resume(self):
        case = onebit_case(ZERO_ONE, EARLIEST_FREEZE)
        first, second = train(case, resume_at=FREEZE + 5)
        assert first.frozen and problems_of([first.history]) == []
        assert torch.equal(first.variance, second.variance)
        torch.testing.assert_close(first.weights, second.weights)
        first, second = train(case, resume_at=FREEZE + 5, then=WITHOUT_PATCH)
        assert not torch.equal(first.variance, second.variance)
