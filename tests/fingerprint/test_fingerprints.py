"""The fingerprint's properties, and the prediction of a step against torch.optim."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_gradfix.audit.checks.prediction import WEIGHT, predict
from ds_gradfix.compat.optimizers.hyperparameters import hyperparameters_of
from ds_gradfix.fingerprint import sketch
from ds_gradfix.fingerprint.sketch import WIDTH, fingerprint
from ds_gradfix.utils.lazy import torch
from ds_gradfix.utils.tensors import checksum
from ds_gradfix.verify.harness.cpu import prepare_cpu


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    prepare_cpu()


def numbers(*shape, seed=0):
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(seed)).float()


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(0, 2**23), st.integers(0, 99), st.booleans())
def test_parts_add_up_in_any_layout(shape, start, cut, sparse):
    tensor = numbers(*shape).transpose(0, -1)
    flat, cut = tensor.flatten(), min(cut, tensor.numel())
    parts = fingerprint(flat[:cut], start) + fingerprint(flat[cut:].bfloat16(), start + cut)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sketch, "_HOST_CHUNK", 32)
        whole = fingerprint(tensor.to_sparse(1) if sparse else tensor, start)
    assert whole[:WIDTH].equal(parts[:WIDTH]) and whole[WIDTH] == pytest.approx(float(flat.square().sum()))


def test_a_part_may_lie_across_two_blocks_of_signs():
    tensor, start = numbers(100), 2**22 - 37
    single = sum(fingerprint(tensor[index : index + 1], start + index) for index in range(100))
    assert fingerprint(tensor, start)[:WIDTH].equal(single[:WIDTH])
    assert not fingerprint(tensor, 2**22).equal(fingerprint(tensor, 0))


@pytest.mark.parametrize("start", [0, 5, 2**22 - 1000])
def test_a_long_tensor_is_the_sum_of_its_short_parts(start):
    tensor = numbers(3 * sketch._HOST_CHUNK + 7).sign()
    parts = sum(fingerprint(part, start + 9999 * index) for index, part in enumerate(tensor.split(9999)))
    assert fingerprint(tensor, start).equal(parts) and fingerprint(tensor.half(), start).equal(parts)


def test_a_checksum_does_not_depend_on_where_the_tensor_lies():
    tensor = numbers(2**21 + 11).bfloat16()
    assert checksum(tensor) == checksum(torch.cat([tensor[:1], tensor])[1:]) != checksum(tensor.roll(4))


def test_its_length_estimates_the_norm():
    ratios = [fingerprint(tensor := numbers(5000, seed=seed) + 5)[:WIDTH].norm() / tensor.norm() for seed in range(99)]
    assert 0.5 < min(ratios) < max(ratios) < 2


def test_it_is_that_of_the_files_version_1():
    """Checkpoints that users have stored hold these."""
    assert fingerprint(torch.arange(1000.0), 2**22 - 500)[:3].tolist() == [9348, 9361, 9374]


def test_autocast_and_the_random_generator_are_untouched():
    sketch.signs_on.cache_clear()
    tensor, state = torch.linspace(0, 1, 999), torch.get_rng_state()
    with torch.autocast("cpu"):
        inside = fingerprint(tensor)
    assert inside.equal(fingerprint(tensor)) and state.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.5, 0.6), "amsgrad": True}),
        ("Adam", {"maximize": True, "weight_decay": 0.1}),
        ("AdamW", {"weight_decay": 0.1, "eps": 0.5}),
    ],
)
def test_the_prediction_is_torchs_step(name, options):
    weight = numbers(50).double()
    optimizer = getattr(torch.optim, name)([weight], lr=0.1, **options)

    def state():  # older torch keeps None for a momentum that is not used
        return {key: value for key, value in {WEIGHT: weight, **optimizer.state[weight]}.items() if value is not None}

    for step in range(4):
        weight.grad = numbers(50, seed=1 + step).double()
        before = {key: value.clone() for key, value in state().items()}
        predicted = predict(hyperparameters_of(optimizer, optimizer.param_groups[0]), step, weight.grad, before)
        optimizer.step()
        after = state()
        assert set(predicted) == set(after) - {"step"}
        assert all(math.isclose(value.dist(after[key]), 0, abs_tol=1e-9) for key, value in predicted.items())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_checksum_sees_flipped_signs_and_swapped_places(dtype):
    generator = torch.Generator().manual_seed(0)
    for size in (8, 9, 64, 1000) * 50:
        tensor = torch.randn(size, generator=generator).to(getattr(torch, dtype))
        changed = (tensor, -tensor, tensor.roll(4), torch.zeros_like(tensor))
        assert len({int(checksum(each)) for each in changed}) == 4 and checksum(changed[-1]) == 0
