"""The properties of fingerprints and checksums, and the comparison of two fingerprints."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_gradfix.fingerprint import sketch
from ds_gradfix.fingerprint.bits import Checksums
from ds_gradfix.fingerprint.compare import compare, distances
from ds_gradfix.fingerprint.sketch import WIDTH, fingerprint
from ds_gradfix.utils.lazy import torch
from ds_gradfix.utils.tensors import checksum
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.ranks import run_ranks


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


@pytest.mark.parametrize("width", [16, 32, 512, 4096])
def test_any_width_is_a_signed_sum_of_rows(width):
    tensor, start = numbers(2**20 + 12345).sign(), 2**18 * width - 70001
    row, column = (places := torch.arange(start, start + len(tensor))) // width, places % width
    signs = sketch.signs_on(tensor.device, tensor.dtype)[row // 2**18 * 40503 + row % 2**18]
    right = torch.cat([torch.zeros(width).index_add_(0, column, tensor * signs), tensor.square().sum().view(1)])
    parts = fingerprint(tensor[:77], start, width) + fingerprint(tensor[77:].bfloat16(), start + 77, width)
    assert fingerprint(tensor, start, width).equal(right) and parts.equal(right)


@pytest.mark.parametrize("width", [16, 4096])
@pytest.mark.parametrize("start", [0, 2**22 - 2**19 - 77, 2**30 - 2**19])
def test_a_gpus_product_gives_the_same_numbers(width, start, monkeypatch):
    """The CPU lacks that kernel, so a product in fp32 stands in."""
    tensor, bmm, calls = numbers(2**10, 2**10).sign().bfloat16(), torch.bmm, []
    right = fingerprint(tensor, start, width)
    monkeypatch.setattr(sketch, "_has_exact_product", lambda tensor: True)
    monkeypatch.setattr(sketch, "_PIECE", 3 * 2**18)
    monkeypatch.setattr("torch.bmm", lambda *pair, out_dtype: calls.append(1) or bmm(*(it.float() for it in pair)))
    found = fingerprint(tensor, start, width)
    assert calls and found[:width].equal(right[:width]) and found[width] == pytest.approx(float(right[width]), rel=1e-4)


def gpu_against_cpu(dtype):
    torch.backends.cuda.matmul.allow_tf32 = True
    tensor = (torch.randn(2**25 + 5) + 1).to(getattr(torch, dtype))
    with torch.autocast("cuda"):
        found = fingerprint(tensor.cuda(), 3).tolist()
    pair = compare(found, fingerprint(tensor, 3).tolist())
    return pair.error, pair.one / pair.other


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_gpu_rounds_no_fingerprint(dtype, gpus):
    distance, ratio = run_ranks(gpu_against_cpu, dtype, ranks=1, on_device=True)[0]
    assert distance < 3e-6 and ratio == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_checksums_of_many_tensors_show_which_has_changed(dtype, monkeypatch):
    monkeypatch.setattr("ds_gradfix.fingerprint.bits._SMALL", 2**14)
    sizes = [3, 8, 8, 0, 2**15 + 1, 2**15 + 4, 2**15, 2**15]
    flat = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    *tensors, last = flat.split(sizes)
    tensors = dict(enumerate([*tensors, last.view(2**7, -1).T]))
    before = Checksums(tensors.items()).numbers()
    for key, tensor in ((key, tensor) for key, tensor in tensors.items() if tensor.numel()):
        old, places = tensor.clone(), [0, 1, 2, len(tensor) // 2, *range(len(tensor) - 1, -1, -1)[:70:3]]
        bumped = (old.index_fill(0, torch.tensor(place), 9) for place in places)
        for new in (-old, old.roll(4, 0), *bumped, old * 0 + 0):
            tensor.copy_(new)
            now = Checksums(tensors.items()).numbers()
            assert [each for each in now if now[each] != before[each]] == [key]
        assert now[key] == 0
        tensor.copy_(old)


def test_a_checksum_does_not_depend_on_where_the_tensor_lies():
    tensor = numbers(2**21 + 11).bfloat16()
    assert checksum(tensor) == checksum(torch.cat([tensor[:1], tensor])[1:]) != checksum(tensor.roll(4))


def test_its_length_estimates_the_norm():
    ratios = [fingerprint(tensor := numbers(5000, seed=seed) + 5)[:WIDTH].norm() / tensor.norm() for seed in range(99)]
    assert 0.5 < min(ratios) < max(ratios) < 2


def pair_of(one, other):
    return compare(fingerprint(one).tolist(), fingerprint(other).tolist())


def test_a_comparison_tells_a_factor_from_other_values_of_the_same_norm():
    tensor = numbers(5000)
    same, scaled, shifted = (pair_of(tensor, other) for other in (tensor, -2 * tensor, tensor.roll(1)))
    assert (same.distance, same.error, same.one) == (0, 0, pytest.approx(float(tensor.norm())))
    assert (scaled.cosine, scaled.other / scaled.one) == pytest.approx((-1, 2))
    assert shifted.one == shifted.other and 0.5 < shifted.distance / tensor.dist(tensor.roll(1)) < 2


def test_a_tensor_whose_squares_underflow_still_has_a_size():
    pair = pair_of(numbers(100) * 1e-30, torch.zeros(100))
    assert pair.size == 0 < pair.distance == pair.estimated_size


def test_tables_are_compared_as_their_rows_are():
    one, other = (torch.stack([fingerprint(row) for row in numbers(3, 99, seed=seed)]).double() for seed in (1, 2))
    by_row = [compare(*rows).distance for rows in zip(one.tolist(), other.tolist())]
    assert distances(one[:, :WIDTH], other[:, :WIDTH]).tolist() == by_row


def test_it_is_that_of_the_files_version_1():
    """Checkpoints that users have stored hold these."""
    assert fingerprint(torch.arange(1000.0), 2**22 - 500)[:3].tolist() == [9348, 9361, 9374]


def test_autocast_and_the_random_generator_are_untouched():
    sketch.signs_on.cache_clear(), sketch._signs.cache_clear()
    tensor, state = torch.linspace(0, 1, 999), torch.get_rng_state()
    with torch.autocast("cpu"):
        inside = fingerprint(tensor)
    assert inside.equal(fingerprint(tensor)) and state.equal(torch.get_rng_state())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_checksum_sees_flipped_signs_and_swapped_places(dtype):
    generator = torch.Generator().manual_seed(0)
    for size in (8, 9, 64, 1000) * 50:
        tensor = torch.randn(size, generator=generator).to(getattr(torch, dtype))
        changed = (tensor, -tensor, tensor.roll(4), torch.zeros_like(tensor))
        assert len({int(checksum(each)) for each in changed}) == 4 and checksum(changed[-1]) == 0
