"""Bounds on what the plugin allocates, and that it lets go of it. Peaks are in benchmarks/peak_memory.py."""

import gc
import math
from dataclasses import replace

import pytest
from helpers import build, on_ranks
from hypothesis import given
from hypothesis import strategies as st

import ds_gradfix
from ds_gradfix.runtime.state import state_of
from ds_gradfix.utils import tensors
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.replay.case import InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES

ROWS, WIDTH = 2**13, 2**10  # One tensor of this size takes 32 MiB in fp32, so a copy of it exceeds the budget.
BUDGET = 12 * 2**20
KINDS = ["first", "audited", "audited", "ordinary", "skipped", "traced", "mostly frozen", "mostly frozen"]
KINDS += ["mostly unused", "counted apart"]


def peaks_by_step(case, plugin, frozen_at_first):
    """The most bytes that the engine's tensors hold at one time, in each step."""
    import weakref

    import deepspeed
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    live, peaks = {}, [0]

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            fresh = not any(each.alias_info for each in operator._schema.returns) and operator.namespace == "aten"
            for storage in (each.untyped_storage() for each in tree_leaves(result) if fresh and torch.is_tensor(each)):
                live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, live.pop, id(storage), None)
            # A reduction in a wider dtype copies its input, inside the kernel.
            dtype = (kwargs or {}).get("dtype")
            is_reduction = operator.overloadpacket.__name__ in ("sum", "linalg_vector_norm")
            widens = dtype and is_reduction and dtype != args[0].dtype
            peaks[-1] = max(peaks[-1], sum(live.values()) + (args[0].numel() * dtype.itemsize if widens else 0))
            return result

    switch_plugin(plugin)
    table = torch.nn.Embedding(ROWS, WIDTH, _weight=torch.full((ROWS, WIDTH), 0.01))
    model = torch.nn.Sequential(table, torch.nn.Linear(WIDTH, 8))
    config = replace(case, clip=CLIP, zero={"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**8})
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with Allocations():
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config.deepspeed_config())
    table.register_forward_hook(lambda *call: call[2].detach() if kind == "mostly unused" else None)
    for kind in KINDS[: 2 if frozen_at_first else None]:
        table.requires_grad_(kind != "mostly frozen" and not frozen_at_first)
        peaks.append(0)
        with Allocations():
            loss = engine(torch.tensor([1, 2])).float().square().mean()
            # Where stock would not survive the NaN, its ordinary step is the baseline.
            survives = plugin is not None or case.precision == "fp16"
            engine.backward(loss * (math.nan if kind == "skipped" and survives else 1))
            engine.step()
    return peaks[1:]


@pytest.mark.any_release
@pytest.mark.parametrize("frozen_at_first", [False, True])
@pytest.mark.parametrize(
    "family", ["plain", "unfused", "bf16-optimizer", "zero1", "zero2", "zero2-offload", "zero3", "zero3-offload"]
)
@pytest.mark.slow
def test_no_step_allocates_much_more_than_stocks(family, frozen_at_first):
    stock, patched = (on_ranks(peaks_by_step, FAMILIES[family], each, frozen_at_first, ranks=1) for each in (None, {}))
    assert max(stock) > (0 if frozen_at_first else 2 * BUDGET)
    # Zeros stand in for a gradient that other steps have, so those steps are the baseline.
    stock = [stock[KINDS.index("ordinary")] if kind == "mostly unused" else size for kind, size in zip(KINDS, stock)]
    more = [(kind, ours - theirs) for kind, theirs, ours in zip(KINDS, stock, patched)]
    assert max(size for _, size in more) <= BUDGET, [(kind, size // 2**20) for kind, size in more]


@pytest.mark.any_release
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_no_tensor_outlives_its_step_without_the_collector(family):
    def work(plugin):
        import torch

        def live_tensors():
            return sum(torch.Tensor in type(each).__mro__ for each in gc.get_objects())

        switch_plugin(plugin)
        trainee, counts = build(replace(case, fault=None if plugin is None else InjectedFault(math.nan))), []
        gc.disable()
        for step in range(17):
            trainee.step(step)
            if step in (4, 16):
                counts.append(live_tensors())
        return (counts[1] - counts[0]) / 12

    # The leak per step is rounded, as gloo's threads hold the tensors of a finished collective for a moment.
    case = replace(FAMILIES[family], clip=CLIP, unused="always")
    assert round(on_ranks(work, {}, ranks=case.ranks)) <= max(0, round(on_ranks(work, None, ranks=case.ranks)))


def test_backwards_without_a_step_are_not_kept_for_ever(monkeypatch):
    monkeypatch.setattr("ds_gradfix.callbacks.losses._KEPT", 3)

    def work():
        from torch.multiprocessing.reductions import StorageWeakRef

        ds_gradfix.apply()
        trainee, storages = build(FAMILIES["plain"]), []
        for step in range(10):
            loss = trainee.engine(*trainee.batch(step, 0))
            trainee.engine.backward(loss)
            storages.append(StorageWeakRef(loss.untyped_storage()))
        kept = [len(each._under_way) for each in state_of(trainee.engine).callbacks if hasattr(each, "_under_way")]
        return sum(not each.expired() for each in storages[:-1]), kept

    assert on_ranks(work) == (0, [3])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.booleans(), st.integers(1, 20))
def test_chunks_cover_any_layout_once(shape, transposed, size):
    prepare_cpu()
    import torch

    tensor = torch.arange(math.prod(shape)).view(shape).transpose(0, -transposed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "_HOST_CHUNK", size)
        parts = list(tensors.chunks(tensor))
        assert tensors.checksum(tensor) == tensor.sum() and tensors.any_nonzero(tensor) == tensor.any()
    assert sorted(value for part in parts for value in part.flatten().tolist()) == list(range(tensor.numel()))
    assert max(part.numel() for part in parts) <= size


def test_the_norm_of_a_long_tensor_is_accurate():
    prepare_cpu()
    import torch

    assert float(tensors.sum_of_squares([torch.full((2**26,), 0.1)]).sqrt()) == pytest.approx(819.2, rel=2e-3)
