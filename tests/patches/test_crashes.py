"""The repairs of crashes on real architectures, and in runs that stock gets right."""

import copy
import functools
import pickle

import pytest
from helpers import on_ranks
from paths import weights_of

from ds_gradfix.runtime.status import installed_libraries, installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.frameworks.workload import LENGTH, VOCABULARY, language_model
from ds_gradfix.verify.harness.plugin import PATCHED, switch_plugin, times_acted
from ds_gradfix.verify.harness.ranks import RanksFailed
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios.crashes import ddp_style_accumulation
from ds_gradfix.versions import within


@pytest.mark.long
@pytest.mark.any_stack
def test_lora_with_checkpointing_under_zero3_matches_ddp_for_30_steps(release):
    released = {"stage3_max_reuse_distance": 0}
    job = FrameworkJob(
        stage=3, lora=True, only_adapters=True, checkpointing=True, accumulation=1, micro_batches=30, zero=released
    )
    patched = trial.run_job(job, PATCHED)
    assert (patched.problems, patched.warnings) == ([], []), patched.traceback
    if within(release, "<=0.19.2"):
        assert "CheckpointError" in trial.run_job(job, {"disable": ["frozen-recompute"]}).traceback


@pytest.mark.any_release
def test_no_sync_alone_accumulates_under_zero1_with_overlap_comm(release):
    if not within(release, ">=0.16.0"):
        pytest.skip("there is no no_sync yet")

    def work(plugin):
        switch_plugin(plugin)
        _, result, right, _ = ddp_style_accumulation(Case(1, zero={"overlap_comm": True}))
        return result.tolist(), right.tolist()

    result, right = on_ranks(work, {})
    assert result == right
    with pytest.raises(RanksFailed, match="already been reduced"):
        on_ranks(work, {"disable": ["routed-experts"]})


def with_an_empty_group(plugin):
    switch_plugin(plugin)
    model = probe.make_model((4,))
    optimizer = torch.optim.SGD([{"params": [], "lr": 0.001}, {"params": model.parameters(), "lr": 0.5}])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step)
    return probe.build(Case(2, ranks=1), model, optimizer, lr_scheduler=scheduler), scheduler


@pytest.mark.any_release
@pytest.mark.parametrize("plugin", [None, {}])
def test_a_script_may_cut_the_schedulers_lists_down_by_itself(plugin):
    def work():
        engine, scheduler = with_an_empty_group(plugin)
        del scheduler.base_lrs[0], scheduler.lr_lambdas[0]
        probe.train(engine, [1.0], [1.0])
        return probe.read(engine).tolist(), scheduler.get_last_lr()

    assert on_ranks(work, ranks=1) == ([-1.5] * 4, [1.5])


def test_a_scheduler_that_keeps_an_empty_groups_place_copies_and_pickles_nothing_of_ours():
    def work():
        _, scheduler = with_an_empty_group({})
        view = scheduler.optimizer
        return len(view.param_groups), type(copy.deepcopy(view)).__name__, b"ds_gradfix" in pickle.dumps(view)

    assert on_ranks(work, ranks=1) == (2, "SGD", False)


def moe_model(family, experts):
    import transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=8, moe_intermediate_size=8, num_hidden_layers=1)
    sizes.update(num_attention_heads=2, num_key_value_heads=2, initializer_range=0.2, use_cache=False)
    deepseek = dict(n_routed_experts=experts, n_group=1, topk_group=1, first_k_dense_replace=0, kv_lora_rank=4)
    own = {
        "qwen3_moe": dict(num_experts=experts),
        "qwen2_moe": dict(num_experts=experts, shared_expert_intermediate_size=8),
        "deepseek_v3": dict(deepseek, q_lora_rank=4, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=4),
    }
    if family == "switch":
        layers = dict(num_layers=2, num_sparse_encoder_layers=1, num_decoder_layers=1, num_sparse_decoder_layers=0)
        usual = dict(dropout_rate=0.0, router_jitter_noise=0.0, decoder_start_token_id=0, use_cache=False)
        sizes = dict(vocab_size=32, d_model=16, d_kv=8, d_ff=8, num_heads=2, num_experts=experts)
        config = transformers.SwitchTransformersConfig(**sizes, **layers, **usual)
        return transformers.SwitchTransformersForConditionalGeneration(config)
    config = transformers.AutoConfig.for_model(family, **sizes, **own[family], num_experts_per_tok=2)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss_of(model, step, rank, tokens):
    """Two forwards make one loss, as in DPO."""
    batches = torch.randint(32, (2, 1, tokens), generator=torch.Generator().manual_seed(2 * step + rank))
    return sum(model(input_ids=ids, labels=ids).loss for ids in batches)


def train_moe(family, plugin, experts, tokens, reentrant, steps):
    """Returns the weights, their error against plain PyTorch, and how often the patch has acted."""
    switch_plugin(plugin)
    plain, model = moe_model(family, experts).train(), moe_model(family, experts).train()
    start = torch.nn.utils.parameters_to_vector(plain.parameters()).detach()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # DeepSpeed makes some of these blocks leaf modules by default, from 0.18.
    zero = {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
    if within(installed_release(), ">=0.18"):
        zero["leaf_module"] = {"classes": []}
    optimizer = torch.optim.SGD(plain.parameters(), 0.01)
    engine = probe.build(Case(3, zero=zero), model, torch.optim.SGD(model.parameters(), 0.01))
    for step in range(steps):
        engine.backward(loss_of(engine, step, probe.rank(), tokens))
        engine.step()
        optimizer.zero_grad()
        (sum(loss_of(plain, step, rank, tokens) for rank in range(2)) / 2).backward()
        optimizer.step()
    weights = torch.cat([trial._full_weight(param).flatten() for param in model.parameters()])
    wanted = torch.nn.utils.parameters_to_vector(plain.parameters()).detach()
    error = float((weights - wanted).norm() / (wanted - start).norm())
    return weights.tolist(), error, times_acted(engine)["skipped-experts"] if plugin is not None else 0


def import_transformers():
    trial.prepare_cpu()
    trial.import_libraries(FrameworkJob())


@pytest.mark.long
@pytest.mark.any_stack
@pytest.mark.parametrize(
    ("family", "reentrant", "steps"),
    [("qwen3_moe", None, 30), ("qwen2_moe", False, 3), ("deepseek_v3", True, 3), ("switch", False, 3)],
)
def test_ranks_that_use_different_experts_train_under_zero3(family, reentrant, steps):
    libraries = installed_libraries()
    if not libraries.meets("transformers>=4.47" if family == "switch" else "transformers>=4.57,<5"):
        pytest.skip("this version's block is not known to skip experts")
    import_transformers()
    _, error, acted = on_ranks(train_moe, family, {}, 8, 4, reentrant, steps, seconds=240)
    assert error < trial.TOLERANCE and acted > 0


@pytest.mark.any_stack
def test_a_run_in_which_every_expert_has_tokens_keeps_its_bits():
    import_transformers()
    stock, patched = (on_ranks(train_moe, "switch", plugin, 2, 48, None, 2) for plugin in (None, {}))
    assert patched == stock and stock[1] < trial.TOLERANCE


def train_lora(plugin, case, modules_to_save):
    """Returns the change of the weights. Without a case, it trains under DDP."""
    import peft

    switch_plugin(plugin)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=modules_to_save)
    module = peft.get_peft_model(language_model(FrameworkJob()), config).train()
    start, optimizer = weights_of(module), torch.optim.SGD([p for p in module.parameters() if p.requires_grad], 0.1)
    ddp = functools.partial(torch.nn.parallel.DistributedDataParallel, find_unused_parameters=True)
    model = probe.build(case, module, optimizer) if case else ddp(module)
    torch.manual_seed(probe.rank())
    for ids in torch.randint(VOCABULARY, (4, 2, LENGTH)):
        loss = model(input_ids=ids, labels=ids).loss
        if case:
            model.backward(loss), model.step()
        else:
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    return weights_of(module) - start


@pytest.mark.any_stack
def test_lora_with_modules_to_save_under_zero3_matches_ddp(release):
    case = Case(3, zero={"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0})

    def work():
        wanted, change = train_lora(None, None, ["lm_head"]), train_lora({}, case, ["lm_head"])
        # Stock trains through this wrapper, since token ids need no gradient.
        stock, patched = (train_lora(plugin, case, ["embed_tokens"]) for plugin in (None, {}))
        return float((change - wanted).norm() / wanted.norm()), torch.equal(stock, patched)

    trial.prepare_cpu()
    trial.import_libraries(FrameworkJob(lora=True))
    error, keeps_bits = on_ranks(work)
    assert error < trial.TOLERANCE and keeps_bits
    if within(release, ">=0.16.5,<=0.19.2"):
        with pytest.raises(RanksFailed, match="ds_grads_remaining"):
            on_ranks(train_lora, {"disable": ["forwarding-wrappers"]}, case, ["lm_head"])
