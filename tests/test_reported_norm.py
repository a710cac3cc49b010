"""get_global_grad_norm() serves scripts that were written for a float, and those written for a tensor."""

import copy
import io
import json
import math
import os
import pickle

import pytest
from helpers import on_ranks, train

import ds_gradfix
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case


def with_norm(check):
    def work():
        ds_gradfix.apply()
        engine = train(Case(stage=2, steps=1)).engine
        check(engine.get_global_grad_norm(), ds_gradfix.last_step(engine).grad_norm_post_clip)

    on_ranks(work)


def test_as_a_float():
    def check(norm, value):
        import numpy
        import torch
        import yaml

        assert isinstance(norm, float) and norm == value and hash(norm) == hash(value) and (norm > 0) is True
        assert (json.dumps(norm), f"{norm:.3f}", str(norm)) == (json.dumps(value), f"{value:.3f}", str(value))
        assert (2 * norm, norm / 2, 1 - norm, norm**2, round(norm, 2)) == (
            2 * value,
            value / 2,
            1 - value,
            value**2,
            round(value, 2),
        )
        assert numpy.array([norm]).tolist() == [numpy.mean([norm])] == [value] and math.isfinite(norm)
        assert (torch.ones(2) * norm).equal(norm * torch.ones(2)) and torch.tensor([norm]).equal(torch.tensor([value]))
        assert torch.ones(2).clamp(max=norm).equal(torch.full((2,), norm))
        assert not hasattr(norm, "keys") and yaml.safe_load(yaml.safe_dump(norm)) == value

    with_norm(check)


def test_as_a_tensor():
    def check(norm, value):
        import torch

        tensor = torch.tensor(value)
        assert norm.item() == value and type(norm.item()) is float and (0 + norm + norm).item() == 2 * value
        assert norm.detach().cpu().equal(tensor) and norm.float().dim() == 0 and norm.dtype == torch.float32
        assert torch.isfinite(norm) and not norm.isnan() and torch.stack([norm, tensor]).equal(tensor.repeat(2))
        assert torch.maximum(norm, torch.zeros(())).equal(tensor) and norm.item() == value
        torch.distributed.all_reduce(norm)
        assert norm.item() == 2 * tensor.item() == 2 * (norm / 2)

    with_norm(check)


def through_accelerate(plugin, debug):
    os.environ["ACCELERATE_DEBUG_MODE"] = str(debug)
    import torch
    from accelerate import Accelerator, utils

    if plugin is not None:
        ds_gradfix.apply(**plugin)
    norm = train(Case(stage=2, steps=1)).engine.get_global_grad_norm()
    accelerator, loss = Accelerator(cpu=True), torch.tensor(float(torch.distributed.get_rank()))
    assert accelerator.num_processes == 2 and accelerator.state.debug == debug
    results = [
        accelerator.gather(norm),
        accelerator.reduce(norm / 2, "sum"),
        accelerator.gather(norm * (1 + accelerator.process_index)),
        accelerator.pad_across_processes(norm),
        utils.broadcast(norm),
        accelerator.gather_for_metrics(norm),
        accelerator.gather_for_metrics(input_data=norm),
        *accelerator.gather_for_metrics((loss, norm)),
        *accelerator.gather_for_metrics({"loss": loss, "norm": norm}).values(),
        *utils.reduce({"norms": [norm]}, "mean")["norms"],
    ]
    return [each.tolist() for each in results]


@pytest.mark.any_stack
@pytest.mark.parametrize("debug", [False, True])
def test_the_collectives_of_accelerate_give_what_they_give_on_stock(debug):
    plugins = (None, {"grad_norm": "pre_clip"})
    stock, patched = (run_ranks(through_accelerate, plugin, debug, ranks=2)[0] for plugin in plugins)
    assert patched == [pytest.approx(each) for each in stock]


@pytest.mark.any_stack
def test_accelerate_still_gathers_a_list_of_numbers_as_objects():
    def work():
        from accelerate import Accelerator

        ds_gradfix.apply()
        norm, accelerator = train(Case(stage=2, steps=1)).engine.get_global_grad_norm(), Accelerator(cpu=True)
        assert accelerator.gather_for_metrics([norm]) == [norm, norm]
        assert accelerator.gather_for_metrics([{"norm": norm}]) == [{"norm": norm}] * 2
        assert accelerator.gather_for_metrics([[norm]]) == [[norm]] * 2
        assert accelerator.gather_for_metrics([{"norm": norm, "step": 1}]) == [{"norm": norm, "step": 1}] * 2

    run_ranks(work, ranks=2)


def test_a_compiled_function_can_use_accelerate():
    def work():
        import torch
        from accelerate.utils import convert_to_fp32, find_device

        ds_gradfix.apply()
        widen = torch.compile(lambda half: convert_to_fp32({"out": [half * 2]}), backend="eager", fullgraph=True)
        assert widen(torch.ones(2).half())["out"][0].dtype == torch.float32
        move = torch.compile(lambda data: data[1].to(find_device(data)) * 2, backend="eager", fullgraph=True)
        assert move([1.0, torch.ones(2)]).tolist() == [2, 2]

    on_ranks(work)


def test_code_that_takes_only_a_real_tensor_gets_one_from_detach():
    def check(norm, value):
        from accelerate.utils import reduce

        ds_gradfix.apply(disable=["accelerate-norm"])
        with pytest.raises(TypeError, match="ReportedNorm"):
            reduce(norm, "mean")
        assert reduce(norm.detach(), "mean").item() == pytest.approx(value)

    with_norm(check)


def test_without_its_patch_it_is_the_tensor_of_stock():
    def work():
        import torch

        ds_gradfix.apply(disable=["post-clip-norm"])
        assert torch.is_tensor(train(Case(stage=2, steps=1)).engine.get_global_grad_norm())

    on_ranks(work)


def test_it_is_stored_without_the_plugin():
    def check(norm, value):
        import torch

        content, file = pickle.dumps({"norm": norm}), io.BytesIO()
        torch.save({"norm": norm}, file)
        assert b"gradfix" not in content + file.getvalue()
        assert type(pickle.loads(content)["norm"]) is float and pickle.loads(content)["norm"] == value
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["norm"].item() == value
        assert copy.deepcopy(norm).item() == copy.copy(norm) == value

    with_norm(check)
