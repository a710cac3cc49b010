import pytest
import torch

from ds_gradfix.utils import word_sums


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_changed_bit_shows_wherever_it_is(dtype, monkeypatch):
    monkeypatch.setattr(word_sums, "_LARGE", 16)
    monkeypatch.setattr(word_sums, "_BATCH", 8)
    flat = torch.randn(90, generator=torch.Generator().manual_seed(0)).to(dtype)
    first, large, matrix, *others = flat.split([3, 34, 20, 0, 7, 5, 15, 6])
    tensors, add_up = [first, large, matrix.view(4, 5).T, *others], word_sums.WordSums()
    before, bits = add_up(tensors), flat.view(torch.int16 if dtype == torch.bfloat16 else torch.int32)
    for index in range(len(flat)):
        bits[index] ^= 1
        assert not add_up(tensors).equal(before), index
        bits[index] ^= 1
    assert add_up(tensors).equal(before)
