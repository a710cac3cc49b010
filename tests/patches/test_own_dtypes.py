"""Tensors that a model holds in a dtype of their own keep it, and no model crashes for that."""

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.utils.lazy import accelerator, torch
from ds_gradfix.utils.shadow import shadowed
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

HALF = Case(stage=2, precision="bf16", ranks=1)
SIZES = dict(vocab_size=32, hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
EXPERTS = dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1, moe_intermediate_size=8)
ARCHITECTURES = {
    "llama": {},
    "gpt_neox": {},
    "gemma3_text": {"head_dim": 16, "num_key_value_heads": 2},
    "glm4_moe": {**EXPERTS, "first_k_dense_replace": 0, "num_key_value_heads": 2},
}


def own_buffers(model):
    """Before transformers 5, GLM's list lacks its router's bias."""
    endings = ("inv_freq", *(getattr(model, "_keep_in_fp32_modules_strict", None) or ()))
    return {name: each.clone() for name, each in model.named_buffers() if name.endswith(endings)}


@pytest.mark.any_release
@pytest.mark.any_stack
def test_real_models_train_with_the_buffers_that_they_are_served_with():
    def work():
        import transformers
        from transformers.integrations import HfDeepSpeedConfig

        switch_plugin(AUDITED)
        load, known = transformers.AutoModelForCausalLM, transformers.CONFIG_MAPPING
        exact, tokens = {}, torch.arange(8)[None]
        for name in (each for each in ARCHITECTURES if each in known):
            model = load.from_config(known[name](**SIZES, **ARCHITECTURES[name], use_cache=False))
            for bias in (each for key, each in model.named_buffers() if key.endswith("correction_bias")):
                bias.copy_(torch.linspace(7, 7.01, 4))
            exact[name] = own_buffers(model)
            model.save_pretrained(scratch_folder() / name)
        with captured_messages() as warnings:
            for case in (HALF, Case(stage=3, precision="bf16", ranks=1)):
                partitions = HfDeepSpeedConfig(case.deepspeed_config())  # While it lives, models load under zero.Init.
                for name, wanted in exact.items():
                    try:
                        model = load.from_pretrained(scratch_folder() / name).train()
                    except IndexError:  # transformers 4.57 cannot load Gemma 3 under ZeRO-3, on stock either.
                        switch_plugin(None)
                        assert name == "gemma3_text" and case.stage == 3
                        with pytest.raises(IndexError):
                            load.from_pretrained(scratch_folder() / name)
                        switch_plugin(AUDITED)
                        continue
                    engine = probe.build(case, model)
                    engine.backward(engine(tokens, labels=tokens).loss)
                    engine.step()
                    assert wanted and partitions.is_zero3() == (case.stage == 3)
                    torch.testing.assert_close(own_buffers(model), wanted, rtol=0, atol=0, msg=f"{name}, {case}")
        return warnings

    assert on_ranks(work, ranks=1, seconds=180) == []


def with_buffers():
    model = probe.make_model((4,))
    model.register_buffer("table", torch.full((2,), 1.001))
    model.register_buffer("router_bias", torch.full((2,), 1.001))
    model.codec = torch.nn.BatchNorm1d(2)
    model._keep_in_fp32_modules_strict = ["router_bias", "codec"]
    return model


@pytest.mark.any_release
def test_other_buffers_are_cast_unless_the_patch_is_enabled(release):
    if within(release, ">0.19.1"):
        pytest.skip("this release casts no buffers")

    def work():
        found = []
        for plugin in ({}, {"enable": ["fp32-buffers"]}, {"disable": ["fp32-list"]}, {"observe": True}):
            switch_plugin(plugin)
            patches = ds_gradfix.status(probe.build(HALF, model := with_buffers())).patches
            active = [name for name in ("fp32-buffers", "fp32-list") if patches[name].state == "active"]
            found.append(([name for name, each in model.named_buffers() if each.dtype == torch.float32], active))
        return found

    default, enabled, *off = on_ranks(work, ranks=1)
    assert default == (["router_bias"], ["fp32-list"]) and off == [([], [])] * 2
    assert enabled == (["table", "router_bias"], ["fp32-buffers", "fp32-list"])


@pytest.mark.any_release
def test_fp8_weights_train_and_their_checkpoints_load_with_and_without_the_plugin(release):
    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.zeros(4))
            self.weight = torch.nn.Parameter(torch.arange(4.0).to(torch.float8_e4m3fn), requires_grad=False)
            self.register_buffer("router_bias", torch.ones(2))
            self._keep_in_fp32_modules_strict = ["router_bias"]

        def forward(self):
            self.seen = self.weight.element_size(), self.weight.float().tolist()
            return (self.weight.float() * self.scale).sum()

    def work():
        seen, folder = [], str(scratch_folder())
        for turn, plugin in enumerate((AUDITED, None, AUDITED)):
            switch_plugin(plugin)
            with captured_messages() as warnings:
                model = Packed()
                given = [model.weight, model.scale] if within(release, "<=0.19.7") else [model.scale]
                engine = probe.build(Case(stage=2, precision="bf16"), model, torch.optim.SGD(given, 1))
                if turn:
                    engine.load_checkpoint(folder)
                engine.backward(loss := engine())
                engine.step()
                engine.save_checkpoint(folder)
            seen.append((loss.item(), *model.seen, warnings))
        return seen[::2]

    assert on_ranks(work) == [(loss, 1, [0, 1, 2, 3], []) for loss in (0, -28)]


@pytest.mark.any_release
def test_fp8_weights_are_still_cast_where_deepspeed_cannot_do_without(release):
    if within(release, ">0.19.7"):
        pytest.skip("this release casts none")

    def work():
        switch_plugin({})
        for case in (Case(precision="fp16"), Case(stage=3, precision="fp16")):
            model = probe.make_model((4,))
            model.first = torch.nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
            probe.train(engine := probe.build(case, model), [1.0])
            assert model.first.dtype == torch.float16 and probe.read(engine).tolist() == [-1] * 4

    on_ranks(work)


@pytest.mark.any_release
def test_the_sum_is_in_fp32_from_the_first_micro_batch_of_each_step():
    def work():
        switch_plugin(AUDITED)
        errors = []
        with captured_messages() as warnings:
            for precision, tiny in (("bf16", 2**-9), ("fp16", 2**-12)):
                case = Case(stage=2, precision=precision, accumulation=4, accumulation_dtype="fp32")
                engine = probe.build(case, probe.make_model((5,), (4,)))
                for _ in range(2):
                    probe.train(engine, *([each, each] for each in (1.0, tiny, tiny, -1.0)))
                errors.append(float((probe.read(engine) + tiny).abs().max()))
        return errors, warnings

    assert on_ranks(work) == ([0, 0], [])


@pytest.mark.any_release
@pytest.mark.parametrize("nodes", [1, 2])
def test_quantized_gradients_are_stopped_only_on_several_nodes(nodes, release):
    def work():
        switch_plugin({})
        case = Case(stage=3, precision="fp16", ranks=2 * nodes, zero={"zero_quantized_gradients": True})
        with shadowed(accelerator(), device_count=lambda: 2):
            try:
                probe.build(case, probe.make_model((8,)))
            except ds_gradfix.GradfixError as error:
                return "disable=quantized-scale" in str(error)
        return False

    assert run_ranks(work, ranks=2 * nodes, seconds=60) == [nodes > 1 and within(release, "<0.20")] * 2 * nodes
