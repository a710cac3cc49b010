"""Scripts on which the audit must neither harm nor claim too much."""

import gc
import os
import weakref

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.audit.capture import window
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


def start(model=None, optimizer=None, stage=0, **config):
    import deepspeed

    ds_gradfix.apply()
    torch.manual_seed(0)
    model = model or torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config |= {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    optimizer = (optimizer or torch.optim.AdamW)(list(model.parameters()), 1e-3)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def backward(engine, inputs=None):
    engine.backward(engine(torch.randn(2, 8) if inputs is None else inputs).square().mean())


def step(engine, inputs=None):
    backward(engine, inputs)
    engine.step()


def is_first():
    return os.environ["RANK"] == "0"


def test_a_buffer_that_only_one_rank_has(tmp_path):
    def work():
        engine = start(stage=2)
        step(engine)
        if is_first():  # A profiler leaves such a buffer.
            engine.module.register_buffer("total_ops", torch.ones(1))
        with captured_messages() as warnings:
            engine.save_checkpoint(str(tmp_path))
            engine.load_checkpoint(str(tmp_path), load_module_strict=False)
        return ds_gradfix.last_audit(engine).passed, warnings

    assert on_ranks(work) == (("resume",), [])


def test_a_parameter_that_only_one_rank_has_lost_costs_a_warning(tmp_path):
    def work():
        engine = start()
        if is_first():
            del next(engine.module.children()).bias
        with captured_messages() as warnings:
            engine.save_checkpoint(str(tmp_path))
        return warnings

    (warning,) = on_ranks(work)
    assert "some replicas have 4 parameters, and others 3" in warning and (tmp_path / "latest").exists()


def test_an_optimizer_whose_order_differs_between_ranks():
    def work():
        engine = start(optimizer=lambda params, rate: torch.optim.AdamW(params[:: 1 if is_first() else -1], rate))
        step(engine)
        return ds_gradfix.last_audit(engine)

    record = on_ranks(work)
    assert record.findings == [] and {"gradient", "update", "replicas"} <= set(record.passed)


def test_inputs_that_need_a_gradient_are_let_go():
    def work():
        engine, inputs = start(gradient_accumulation_steps=8), []
        for _ in range(7):
            inputs.append(weakref.ref(leaf := torch.randn(2, 8, requires_grad=True)))
            step(engine, leaf)
        gc.collect()
        return [each() is not None for each in inputs[:-1]]

    assert on_ranks(work) == [False] * 6


def test_an_engine_that_is_left_behind_takes_its_hooks_off():
    def work():
        model = start().module
        for _ in range(window._MOST_BARE_BACKWARDS + 1):
            model(torch.randn(2, 8)).sum().backward()
        return [len(param._backward_hooks or ()) for param in model.parameters()]

    assert on_ranks(work) == [0] * 4


def test_a_script_that_steps_the_wrapper_off_a_boundary_is_left_alone():
    def own_step(engine):
        engine.set_gradient_accumulation_boundary(True), backward(engine)
        engine.set_gradient_accumulation_boundary(False), engine.optimizer.step()

    def work():
        from ds_gradfix.audit.capture import edits

        own_step(engine := start(stage=2))
        with pytest.MonkeyPatch.context() as patch, captured_messages() as warnings:
            patch.setattr(edits.Edits, "_checksums", warnings.append)
            own_step(engine)
        return warnings

    assert on_ranks(work) == []


def test_optimizer_state_without_a_fingerprint_does_not_pass(tmp_path):
    def work():
        engine = start(optimizer=torch.optim.RMSprop)
        step(engine)
        engine.save_checkpoint(str(tmp_path))
        records = []
        for whole in (True, False):
            engine.load_checkpoint(str(tmp_path), load_optimizer_states=whole)
            records.append(ds_gradfix.last_audit(engine))
        return records

    whole, weights_alone = on_ranks(work)
    assert whole.passed == () and whole.not_judged == {"resume": "some saved tensors cannot be compared: square_avg"}
    assert weights_alone.passed == ("resume",)


def test_a_scheduler_that_reports_no_learning_rate_does_not_pass():
    def work():
        engine = start(scheduler={"type": "WarmupLR", "params": {}})
        vars(engine.lr_scheduler).pop("_last_lr", None)  # Some releases have it only after the first step.
        step(engine)
        return ds_gradfix.last_audit(engine).not_judged

    assert on_ranks(work) == {"rate": "the scheduler has not reported a learning rate yet"}


def wrapping_class():
    """As in torchao's FP8 weights, the values are in an inner tensor, and every operator goes through Python."""

    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, values):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
            wrapper.values_ = values
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, operator, types, args, kwargs=None):
            args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda each: each.values_, (args, kwargs or {}))
            result = operator(*args, **kwargs)
            return cls(result) if operator is torch.ops.aten.detach.default else result

        def __tensor_flatten__(self):
            return ["values_"], None

        @staticmethod
        def __tensor_unflatten__(inner, *_):
            return Wrapper(inner["values_"])

    return lambda weight: torch.nn.Parameter(Wrapper(weight))


@pytest.mark.parametrize("kind", ["parameter", "wrapper"])
def test_a_subclass_of_a_weight_is_judged(kind, release):
    def work():
        wrap = wrapping_class() if kind == "wrapper" else type("Tagged", (torch.nn.Parameter,), {})
        results = []
        for stage in (0, 2) if kind == "parameter" or within(release, ">=0.20.4") else (0,):
            model = torch.nn.Linear(8, 8)
            model.weight = wrap(model.weight.detach())
            model.to = lambda device: None  # DeepSpeed wraps its FP8 weights only after it has moved the model.
            step(engine := start(model, stage=stage))
            healthy = ds_gradfix.last_audit(engine)
            engine.allreduce_no_retain = engine.optimizer.allreduce_and_scatter = lambda *args, **kwargs: None
            step(engine, torch.full((2, 8), 1.0 + is_first()))
            results.append(
                (healthy.findings, set(healthy.not_judged), ds_gradfix.last_audit(engine).findings[0].parameters)
            )
        return results

    for findings, not_judged, wrong in on_ranks(work):
        assert (findings, not_judged) == ([], {"rate"}) and "weight" in wrong


def test_a_discarded_bare_backward_before_a_loss_of_zero_is_no_lost_gradient():
    def work():
        with captured_messages() as warnings:
            engine = start()
            engine.module(torch.randn(2, 8)).square().mean().backward()
            for param in engine.parameters():
                param.grad = None
            engine.backward(engine(torch.randn(2, 8)).sum() * 0), engine.step()
        return warnings

    assert on_ranks(work) == []


def test_master_weights_that_are_set_and_gathered_again_are_no_lost_edit():
    def work():
        from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

        with captured_messages() as warnings:
            engine = start(stage=3)
            for _ in range(3):
                kept = {param: safe_get_full_fp32_param(param).clone() for param in engine.parameters()}
                for param, values in kept.items():
                    safe_set_full_fp32_param(param, 1.2 * values)
                engine.empty_partition_cache(), backward(engine)
                for param, values in kept.items():
                    safe_set_full_fp32_param(param, values)
                engine.step()
        return warnings

    assert on_ranks(work) == []


def test_a_clip_that_reaches_only_a_parameter_outside_the_engine_has_shrunk_nothing():
    def work():
        with captured_messages() as warnings:
            engine, outside = start(fp16={"enabled": True, "loss_scale": 2**16}), torch.ones((), requires_grad=True)
            engine.backward(engine(torch.randn(2, 8).half()).float().square().mean() * outside * 1e-3)
            torch.nn.utils.clip_grad_norm_([*engine.parameters(), outside], 1.0), engine.step()
        assert "clipping" in ds_gradfix.last_audit(engine).passed
        return warnings

    assert on_ranks(work) == []
