"""The audit's cost and precision for a large model and many ranks: counted on meta tensors, or simulated."""

import pickle
import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import on_ranks, train
from torch.utils._python_dispatch import TorchDispatchMode

import ds_gradfix
from ds_gradfix.audit.capture.edits import Edits
from ds_gradfix.audit.capture.gathers import Gathers, _read
from ds_gradfix.audit.capture.window import _width_for
from ds_gradfix.audit.checks.resume import _error
from ds_gradfix.audit.state import TensorFingerprint
from ds_gradfix.compat import parallel
from ds_gradfix.fingerprint.layout import sums_and_midranges
from ds_gradfix.fingerprint.sketch import Readings, fingerprint, prepare_for
from ds_gradfix.run_info import Family
from ds_gradfix.step import Gradient
from ds_gradfix.verify.replay.case import Case

LAYER = [(8192, 8192), (1024, 8192), (1024, 8192), (8192, 8192), (28672, 8192), (28672, 8192), (8192, 28672)]
LLAMA_70B = [(128256, 8192), *[*LAYER, (8192,), (8192,)] * 80, (8192,), (128256, 8192)]


class Operators(TorchDispatchMode):
    """Counts every operator, views too, and the most bytes that their results hold. A host sync would raise."""

    def __init__(self):
        super().__init__()
        self.count, self.peak, self.live = 0, 0, Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.count += 1
        if torch.is_tensor(result) and not operator._schema.returns[0].alias_info:
            self.live["bytes"] += result.nbytes
            weakref.finalize(result.untyped_storage(), self.live.subtract, {"bytes": result.nbytes})
            self.peak = max(self.peak, self.live["bytes"])
        return result


def llama_on_meta(ranks):
    """Returns a module for each weight, and the second rank's parts of them, which lie end to end as under ZeRO-3."""
    modules = [torch.nn.Module() for _ in LLAMA_70B]
    for module, shape in zip(modules, LLAMA_70B):
        module.weight = torch.nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device="meta"))
        module.ds_external_parameters = list
    params = [module.weight for module in modules]
    sizes = [-(-param.numel() // ranks) for param in params]
    return modules, dict(zip(params, params[0].new_empty(sum(sizes)).split(sizes)))


def gathers_of(parts, window, turn=0):
    adapter = SimpleNamespace(family=Family.ZERO3, master_slices=[], gathered_dtype=lambda param: param.dtype)
    adapter.own_weight = lambda param: (parts[param][: param.numel()], parts[param].numel(), False)
    return Gathers(SimpleNamespace(adapter=adapter), window, parts, set(), turn)


@pytest.mark.long
@pytest.mark.parametrize(("stage", "ranks"), [(1, 64), (2, 8), (3, 64), (3, 96)])
def test_a_micro_batch_of_a_70b_model_takes_few_operators_and_little_memory(stage, ranks, monkeypatch):
    """It is the costliest kind: with a recomputation, and with all gradients there for the script to edit."""
    for module in ("edits", "weight_readings"):
        monkeypatch.setattr(f"ds_gradfix.audit.capture.{module}.can_read", lambda tensor: True)
    modules, parts = llama_on_meta(ranks)
    gradients = {param: param.detach() for param in parts}
    own_range = dict(list(gradients.items())[: len(parts) // ranks + 2])
    held = [Gradient(*each) for each in {1: gradients, 2: own_range, 3: parts}[stage].items()]
    edits = Edits(SimpleNamespace(editable_gradients=lambda reduced: held))
    gathers = gathers_of(parts, SimpleNamespace(backwards=0))
    width = _width_for(SimpleNamespace(params=list(parts)))
    prepare_for(modules[0].weight)
    with Operators() as operators:
        for kind, is_fresh in enumerate([True, True, False]) if stage == 3 else ():
            for module in modules:
                _read(gathers.readings, dict.fromkeys(gathers._weights_to_read(module, kind), is_fresh), kind)
        assert bool(gathers.readings._wholes) == (stage == 3)
        Readings((param, fingerprint(gradient, width=width)) for param, gradient in gradients.items())
        edits.script_takes_over(reduced=True)
        edits.script_hands_back(step_has_begun=True)
    assert len(modules) == 723 < operators.count <= 10_000 and operators.peak <= 64 * 2**20


def test_every_weight_of_a_70b_model_has_its_turn():
    modules, parts = llama_on_meta(64)
    window, read = SimpleNamespace(backwards=0), Counter()
    gathers = gathers_of(parts, window, turn=5)
    for window.backwards in range(100):
        read.update(param for module in modules for param in gathers._weights_to_read(module, 0))
    assert len(read) == 723 and set(read.values()) == {2}


def on_simulated_ranks(tables):
    """Runs `sums_and_midranges` for all ranks at once: each is a row, and a collective reduces over the rows."""

    def exchange(collective, sent, *operation):
        if collective is parallel.sum_over_replicas:
            return torch.tensor(sent).sum(0).expand(len(sent), -1).tolist()
        assert (collective, operation) == (parallel.reduce_over_replicas, ("MAX",))
        return sent.float().amax(0).double().expand_as(sent)

    joined = sums_and_midranges(exchange, tables.double(), torch.ones(len(tables), 1))
    return [TensorFingerprint("float32", each[0].tolist()) for each in joined]


@pytest.mark.parametrize("ranks", [3, 2048, 20_000])
def test_a_resume_is_as_sharp_on_any_count_of_ranks(ranks):
    generator = torch.Generator().manual_seed(0)
    whole = fingerprint(torch.randn(9999, generator=generator))
    saved, copies = TensorFingerprint("float32", whole.tolist()), whole.repeat(ranks, 1)
    assert _error(saved, on_simulated_ranks(copies)[1]) == 0
    copies[-1] *= 1.001
    assert _error(saved, on_simulated_ranks(copies)[1]) > 0
    copies[-1] = torch.nan
    assert _error(saved, on_simulated_ranks(copies)[1]) == torch.inf

    # Parts that are alike are the worst case for a sum in fp32.
    parts = whole * (1 + torch.rand(ranks, 1, generator=generator) / 1e4) / ranks
    saved = TensorFingerprint("float32", parts.double().sum(0).tolist())
    summed = on_simulated_ranks(parts)[0]
    assert summed.values == pytest.approx(saved.values, rel=1e-9) and _error(saved, summed) == 0


def messages_of_a_run(case, folder):
    """Returns the bytes that each collective of ours brings to this rank, by its kind."""
    sizes, all_reduce, gather = Counter(), parallel._all_reduce, parallel._gather

    def reduced(values, *arguments):
        sizes["reduced"] += values.nbytes
        return all_reduce(values, *arguments)

    def gathered(item, groups):
        sizes["gathered"] += len(items := gather(item, groups))
        return items

    def broadcast(engine, item, send=parallel.from_first_rank):
        sizes["broadcast"] += len(pickle.dumps(item))
        return send(engine, item)

    parallel._all_reduce, parallel._gather, parallel.from_first_rank = reduced, gathered, broadcast
    ds_gradfix.apply(audit_every=2, layer_norms_every=2, skip_spikes=10)
    trainee = train(case)
    trainee.engine.save_checkpoint(folder)
    trainee.engine.load_checkpoint(folder)
    trainee.step(case.steps)
    return sizes


@pytest.mark.long
@pytest.mark.parametrize("stage", [2, 3])
def test_no_message_of_a_healthy_run_grows_with_the_ranks(stage, tmp_path):
    case = Case(stage, steps=5, optimizer="adam", clip=0.5)
    few, many = (
        on_ranks(messages_of_a_run, replace(case, ranks=ranks), str(tmp_path / str(ranks)), ranks=ranks)
        for ranks in (2, 3)
    )
    assert len(few) == 3 and few == many
