"""Frozen parameters are preserved under any optimizer. The scenarios compare that with plain PyTorch."""

import copy
import itertools
from dataclasses import replace

import pytest
from harm.script import Script
from helpers import on_ranks
from hypothesis import given
from hypothesis import strategies as st
from inner_optimizers import torch_optimizer

import ds_gradfix
from ds_gradfix.patches import _frozen_slices, frozen_params
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay import trial
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import SCENARIOS

ELEMENTWISE = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"fused": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {},
    **{name: {} for name in ("Adamax", "NAdam", "RAdam", "Adadelta", "Rprop")},
}


def covered(spans):
    return [index for start, end in spans for index in range(start, end)]


@given(st.lists(st.integers(0, 3000), unique=True, max_size=8).map(sorted), st.integers(1, 600))
def test_each_element_is_stepped_or_left_alone(cuts, tail):
    frozen, size = list(zip(cuts[::2], cuts[1::2])), max(cuts, default=0) + tail
    stepped, edges = _frozen_slices.split_around(frozen, size)
    assert sorted(set(covered(stepped)) - set(covered(edges))) == sorted(set(range(size)) - set(covered(frozen)))
    assert set(covered(edges)) <= set(covered(stepped)) and stepped[0][0] == 0
    assert all(start % _frozen_slices.BLOCK == 0 for start, _ in stepped)
    assert len(covered(edges)) <= 2 * _frozen_slices.BLOCK * len(frozen)


def train_with_a_frozen_layer(make_optimizer, small=frozen_params.SMALL, frozen=range(4), stage=2):
    """Returns the layer's weights after each step, the whole model's at the end, and the warnings."""
    import deepspeed
    import torch

    frozen_params.SMALL = small
    ds_gradfix.apply()
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(40, 40) for _ in range(3)))
    config = Script(stage=stage, precision="fp32", clip=0.0).deepspeed_config("")
    with captured_messages() as warnings:
        optimizer = make_optimizer(list(model.parameters()))
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0] if stage else None
        history = [model[1].weight.tolist()]
        for step in range(7):
            model[1].requires_grad_(step not in frozen)
            loss = (engine or model)(torch.randn(2, 40)).square().mean()
            if engine:
                engine.backward(loss), engine.step()
            else:
                loss.backward(), optimizer.step(), optimizer.zero_grad()
            history.append(model[1].weight.tolist())
    return history, torch.nn.utils.parameters_to_vector(model.parameters()).tolist(), warnings


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.slow
def test_a_thawed_layer_goes_on_as_in_pytorch(name):
    def work():
        make = torch_optimizer(name, **ELEMENTWISE[name])
        for frozen in (range(4), range(2, 5)):
            (history, ours, warnings), (_, plain, _) = (train_with_a_frozen_layer(make, 0, frozen, it) for it in (2, 0))
            assert ours == pytest.approx(plain, abs=1e-6) and warnings == []
            assert [one == other for one, other in zip(history, history[1:])] == [step in frozen for step in range(7)]

    on_ranks(work, ranks=1)


def test_stepping_around_a_frozen_part_gives_the_bits_of_copying_it():
    def work():
        return [train_with_a_frozen_layer(it, frozen=range(2, 7)) for it in (torch_optimizer("AdamW"), with_step_hook)]

    in_parts, copied = on_ranks(work)
    assert in_parts == copied


def test_an_adam_that_cannot_step_a_part_gets_the_bias_correction_of_each_parameters_own_count():
    def make(params):
        optimizer = torch_optimizer("AdamW", eps=1e-12, weight_decay=0.5)(params)
        optimizer.register_step_pre_hook(lambda *arguments: None)
        return optimizer

    def work():
        return [train_with_a_frozen_layer(make, stage=stage)[1] for stage in (2, 0)]

    ours, plain = on_ranks(work, ranks=1)
    assert ours == pytest.approx(plain, abs=1e-6)


def with_step_hook(params):
    optimizer = torch_optimizer("AdamW")(params)
    optimizer.register_step_post_hook(lambda each, *_: [each.state[one] for one in each.param_groups[0]["params"]])
    return optimizer


@pytest.mark.parametrize(
    "make", [torch_optimizer("ASGD"), torch_optimizer("SGD", momentum=0.9, dampening=0.5), with_step_hook]
)
def test_an_unusual_optimizer_gets_a_copy_on_the_host_and_says_so_once(make):
    history, weights, (warning,) = on_ranks(train_with_a_frozen_layer, make, 0, range(2, 5))
    assert "copies their weights and optimizer state to host memory" in warning
    assert (history, weights, []) == on_ranks(train_with_a_frozen_layer, make, 10**9, range(2, 5))
    assert history[2] == history[5] != history[6]


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.parametrize("scenario", [each for each in SCENARIOS if each.patch == "frozen-params"], ids=lambda s: s.id)
def test_the_scenarios_pass_when_whole_blocks_are_left_out(scenario):
    def work():
        _frozen_slices.BLOCK = 4
        return trial._train(scenario.case, {}, True, False)

    outcome = on_ranks(work, ranks=scenario.case.ranks)
    assert outcome.problems == [] and outcome.warnings == []


@pytest.mark.any_release
@pytest.mark.parametrize(("stage", "during"), [*itertools.product((1, 3), ("first_micro", "last_micro"))])
def test_a_layer_that_is_frozen_for_one_micro_batch_keeps_the_others(stage, during):
    (case,) = [each.case for each in SCENARIOS if each.id == "frozen-params/zero2-mid-step"]
    changed = replace(case, stage=stage, frozen_during=during, accumulation=3, zero={"overlap_comm": True})
    assert trial.run_trial(changed, {}).problems == []


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_layer_that_is_unused_and_then_frozen_stays_where_it_is(precision):
    frozen = {"frozen_later": ("optional",), "frozen_during": "last_micro"}
    case = Case(precision=precision, optimizer="momentum", accumulation=2, unused="step", **frozen)
    assert trial.run_trial(case, {}).problems == []


@pytest.mark.any_release
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gradient_that_is_set_by_hand_on_a_frozen_parameter_is_applied(precision):
    def work():
        import deepspeed
        import torch

        ds_gradfix.apply()
        model = torch.nn.Linear(2, 2)
        torch.nn.init.zeros_(model.bias)
        config = Script(stage=0, precision=precision, clip=0.0).deepspeed_config("")
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1), config=config)[0]
        model.bias.requires_grad_(False)
        engine.backward(engine(torch.ones(1, 2).to(model.bias.dtype)).sum())
        model.bias.grad = torch.full_like(model.bias, getattr(engine.optimizer, "loss_scale", 1))
        engine.step()
        return model.bias.tolist()

    assert run_ranks(work) == [[-1, -1]] * 2


def train_with_adam(stage, groups, before_step):
    """Stage 0 stands for plain PyTorch. `groups` are slices of the three layers, and the weights are returned."""
    import deepspeed
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    optimizer = torch.optim.Adam([{"params": list(model[each].parameters())} for each in groups], 0.01)
    config = Script(stage=stage, precision="fp32", clip=0.0).deepspeed_config("")
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0] if stage else None
    for step in range(12):
        before_step(step, model, optimizer, engine)
        loss = (engine or model)(torch.randn(2, 8)).square().mean()
        if engine:
            engine.backward(loss), engine.step()
        else:
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.any_release
def test_a_group_whose_state_is_restarted_forgets_its_missed_steps():
    def train(restart, stage):
        def before_step(step, model, optimizer, engine):
            model[:2].requires_grad_(not 1 <= step < 4)
            if step == 4:
                restart(optimizer.state, optimizer.param_groups[0]["params"])

        return train_with_adam(stage, [slice(1), slice(1, 3)], before_step)

    def drop(state, params):
        return [state.pop(param) for param in params]

    def zero(state, params):
        return [value.zero_() for param in params for value in state[param].values()]

    def work():
        for restart, every in itertools.product((drop, zero), (1, 9)):
            ds_gradfix.apply(audit_every=every)
            with captured_messages() as warnings:
                assert train(restart, 2) == pytest.approx(train(restart, 0), abs=1e-5) and warnings == []

    on_ranks(work)


@pytest.mark.parametrize("frozen", [(0, 1), (3, 4), (0, 1, 2, 3, 4), (3, 4, 8, 9)])
def test_a_state_that_is_rolled_back_in_memory_has_its_missed_steps_of_then(frozen):
    snapshots = []

    def before_step(step, model, optimizer, engine):
        import torch

        if engine and step == 5:  # A NaN is the usual reason for a roll-back.
            engine.backward(engine(torch.full((2, 8), torch.nan)).sum()), engine.step()
        model[0].requires_grad_(step not in frozen)
        if step in (3, 8):
            snapshots.append(copy.deepcopy(optimizer.state_dict()))
        elif step in (5, 10):
            optimizer.load_state_dict(snapshots.pop())

    def train(stage):
        return train_with_adam(stage, [slice(3)], before_step)

    def work():
        ds_gradfix.apply(audit_every=1)
        with captured_messages() as warnings:
            assert train(2) == pytest.approx(train(0), abs=1e-5)
        assert [text for text in warnings if "was skipped" not in text] == []

    on_ranks(work)


@pytest.mark.parametrize("best", [0, 1, 2])
def test_the_state_of_another_trial_brings_its_own_missed_steps(best):
    def train(stage):
        import deepspeed
        import torch

        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        config = Script(stage=stage, precision="fp32", clip=0.0).deepspeed_config("")
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0] if stage else None

        def take_steps(count, frozen=0):
            for step in range(count):
                model[0].requires_grad_(step >= frozen)
                loss = (engine or model)(torch.randn(2, 8)).square().mean()
                if engine:
                    engine.backward(loss), engine.step()
                else:
                    loss.backward(), optimizer.step(), optimizer.zero_grad()
            for state in optimizer.state.values():
                state.setdefault("spectrum", torch.ones(4, dtype=torch.complex64).conj())  # Any tensor may be state.
            return copy.deepcopy(optimizer.state_dict())

        first, trials = take_steps(1), []
        for count, frozen in ((4, 0), (6, 5), (4, 1), (4, 3)):
            optimizer.load_state_dict(copy.deepcopy(first))
            trials.append(take_steps(count, frozen))
        optimizer.load_state_dict(trials[best])
        take_steps(3)
        return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()

    def work():
        ds_gradfix.apply(audit_every=1)
        with captured_messages() as warnings:
            assert train(2) == pytest.approx(train(0), abs=1e-5)
        assert warnings == []

    on_ranks(work)
