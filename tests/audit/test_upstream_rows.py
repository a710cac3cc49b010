"""Upstream's fixes that no patch knows: each fault is brought about on a release that has it, and must be caught."""

import pytest
from harm import kernels
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import accelerator, torch
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import checkpoints, muon, probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios.streams import overlapping
from ds_gradfix.verify.streams.check import check_streams
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


def only_on(releases):
    return pytest.mark.skipif(not within(installed_release(), releases), reason=f"the fault is on {releases}")


def said_during(work, *args, ranks=2, seconds=120):
    def watched():
        ds_gradfix.apply()
        with captured_messages() as warnings:
            result = work(*args)
        return result, "\n".join(warnings)

    return on_ranks(watched, ranks=ranks, seconds=seconds)


def language_model(kind, **sizes):
    import transformers

    torch.manual_seed(0)
    sizes.update(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=4)
    config = getattr(transformers, f"{kind}Config")(**sizes, num_key_value_heads=2, use_cache=False)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def train_on_text(engine, steps):
    tokens = torch.arange(24).view(4, 6)
    for _ in range(steps):
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()


EXPERTS = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}}
FROM_CONFIG = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}


@only_on(">=0.19.2,<=0.19.6")
def test_weights_that_autoep_has_replaced_are_named_as_outside_the_optimizer():
    def work():
        model = language_model("Mixtral", num_local_experts=4)
        train_on_text(probe.build(Case(config=EXPERTS), model, model_parameters=None), 2)

    said = said_during(work)[1]
    assert "Trainable but not in the optimizer" in said and "experts" in said, said


@only_on(">=0.19.8")
def test_autotp_under_zero_init_is_not_accused():
    def work():
        import deepspeed

        with deepspeed.zero.Init(config_dict_or_path=Case(stage=3).deepspeed_config(), dtype=torch.float32):
            model = language_model("Llama")
        case = Case(stage=3, clip=0.01, config={"tensor_parallel": {"autotp_size": 2}, **FROM_CONFIG})
        train_on_text(engine := probe.build(case, model, model_parameters=None), 3)
        return ds_gradfix.last_audit(engine).not_judged["gradient"]

    reason, said = said_during(work)
    assert "spread over tensor-parallel ranks" in reason and said == ""


@only_on("==0.20.2")
def test_frozen_experts_that_a_resume_overwrites_are_caught():
    case = Case(stage=2, config={**EXPERTS, **FROM_CONFIG})

    def built():
        model = language_model("Mixtral", num_local_experts=4)
        model.model.layers[0].mlp.experts.requires_grad_(False)
        return probe.build(case, model, model_parameters=None)

    def work():
        train_on_text(first := built(), 1)
        first.save_checkpoint(str(scratch_folder()))
        built().load_checkpoint(str(scratch_folder()))

    said = said_during(work)[1]
    assert "the loaded weights differ from the saved ones" in said and "experts" in said, said


@only_on(">=0.13.5,<=0.14.0")
def test_shards_that_ds_to_universal_merges_in_the_wrong_order_are_caught(tmp_path):
    def trained(ranks, resumes):
        case = Case(stage=1, precision="bf16", accumulation_dtype="fp32", load="universal", ranks=ranks)
        model, mpu = probe.make_model((44,)), checkpoints.mpu_for(case)
        mpu.get_slice_parallel_world_size = lambda: 1  # A pipeline's grid has this name for it.
        with probe.cpu_adam() as adam:  # The converter fails on the tensor in which torch's Adam counts its steps.
            engine = probe.build(case, model, adam(model.parameters()), int(resumes), mpu=mpu)
        probe.train(engine, [torch.arange(44.0).sin()])  # These releases load only into an engine that has stepped.
        return engine

    def said_by_a_resume_from(ranks):
        folder = tmp_path / str(ranks)
        said_during(lambda: checkpoints.save_universal(trained(ranks, False), folder), ranks=ranks, seconds=400)
        return said_during(lambda: trained(2, True).load_checkpoint(str(folder), checkpoints.UNIVERSAL_TAG)[0])[1]

    assert "differ from the saved ones" not in said_by_a_resume_from(3)
    assert "the loaded weights differ from the saved ones" in said_by_a_resume_from(11)


@only_on("==0.13.4")
def test_a_gather_that_overtakes_the_write_of_hpzs_copy_is_caught():
    case = overlapping({"zero_hpz_partition_size": 2, "stage3_max_reuse_distance": 0}, stage=3)
    report = check_streams(case, {"disable": ["zero3-streams"]}, schedules=2)[0]
    assert report.in_order.accused == () and "head.weight" in report.disturbed["default running late"].accused


@only_on(">=0.16.4")
def test_a_real_model_under_autotp_is_not_accused():
    def work():
        import deepspeed

        accelerator().current_device = lambda: "cpu"  # Older releases take the rank, as text, for a device.
        model = deepspeed.tp_model_init(language_model("Qwen3", head_dim=4), tp_size=2, dtype=torch.float32)
        case = Case(stage=1, clip=0.01, config={"tensor_parallel": {"autotp_size": 2}, **FROM_CONFIG})
        train_on_text(engine := probe.build(case, model, model_parameters=None), 3)
        return ds_gradfix.last_audit(engine).passed

    passed, said = said_during(work)
    assert {"gradient", "replicas"} <= set(passed) and said == ""


@pytest.mark.compiles
@only_on(">=0.17.6")
def test_the_repair_of_muon_holds_with_its_compiled_kernel():
    case = Case(stage=2, ranks=1, zero={"reduce_scatter": False}, config=muon.CONFIG)

    def error():
        ds_gradfix.apply()
        muon.train(case, engine := probe.build(case, probe.make_model(*muon.SHAPES)), range(case.steps))
        return float((probe.read(engine) - muon.reference(case)).norm() / muon.reference(case).norm())

    assert on_ranks(error, ranks=1, seconds=500) < muon.TOLERANCE


@pytest.mark.compiles
def test_cpu_adam_is_stopped_where_it_would_leave_a_strided_weight_alone():
    def moves(plugin):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        switch_plugin(plugin)
        model = probe.make_model((3, 2))
        model.layers[0].weight.data = torch.zeros(2, 3).T
        try:
            engine = probe.build(Case(), model, DeepSpeedCPUAdam(model.parameters()))
        except ds_gradfix.GradfixError as error:
            return "stopped" if "disable=cpu-adam-strides" in str(error) else str(error)
        probe.train(engine, [1.0])
        return bool(probe.read(engine).all())

    prepare_cpu()
    kernels.build_kernel("CPUAdamBuilder")
    has_defect = within(installed_release(), "<=0.19.9")
    assert [on_ranks(moves, plugin) for plugin in (None, {})] == ([False, "stopped"] if has_defect else [True, True])
