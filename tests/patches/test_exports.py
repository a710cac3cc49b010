"""What each way to save leaves on disk under ZeRO-3, with the real libraries. One run of ranks tries many of them."""

import functools
import inspect
import io
import pickle
import sys
import types
import warnings

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix import messages
from ds_gradfix.compat.checkpoints import exports
from ds_gradfix.compat.engine import Engine
from ds_gradfix.patches import placeholder_save
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.utils import rendezvous
from ds_gradfix.utils.lazy import torch
from ds_gradfix.utils.shadow import shadowed
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import from_all_ranks, scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

IS_4 = installed_libraries().meets("transformers<5")
REFUSED = "nothing, GradfixError"
ON_ONE_RANK = ("save_pretrained", "torch.save", "save_file", "accelerator.save")


class Saves:
    """Runs each save into its own folder, and describes in a few words what came of it."""

    def __init__(self, model):
        self.model, self.results, self.texts = model, {}, {}
        self.is_first = probe.rank() == 0

    def run(self, name, save, alone=False):
        folder, answer = scratch_folder() / name, None
        if self.is_first:
            folder.mkdir()
        weights = {
            key: trial._full_weight(param) for key, param in self.model.named_parameters() if param.requires_grad
        }
        rendezvous.PATIENCE_SECONDS = rendezvous._BRIEF_SECONDS = 0.05 if alone else 30
        torch.distributed.barrier()
        with captured_messages() as said:
            try:
                answer = save(str(folder)) if self.is_first or not alone else None
            except (ds_gradfix.GradfixError, ValueError) as error:
                answer, self.texts[name] = type(error).__name__, str(error)
        answers, said = from_all_ranks(answer), [text for texts in from_all_ranks(said) for text in texts]
        self.texts.setdefault(name, " ".join(said))
        words = [
            self._files(folder, weights),
            *{str(each) for each in answers if each is False or isinstance(each, str)},
        ]
        words += ["checkpoint"] if any(folder.glob("*/*optim_states.pt")) else []
        self.results[name] = ", ".join([*words, "warning"] if said else words)

    @staticmethod
    def _files(folder, weights):
        from safetensors.torch import load_file

        saved = {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}
        saved.update({key: each for path in folder.glob("*model.bin") for key, each in torch.load(path).items()})
        saved = {key.replace(".default", "").removeprefix("base_model.model."): each for key, each in saved.items()}
        found = [saved.get(key.replace(".default", "").removeprefix("base_model.model.")) for key in weights]
        if all(each is not None and each.equal(weight) for each, weight in zip(found, weights.values())):
            return "weights"
        if any(folder.glob("*.safetensors")) or saved:
            return "placeholders" if not all(each.numel() for each in saved.values()) else "incomplete"
        return "no weights" if any(folder.iterdir()) else "nothing"


def trained(kind, gathers):
    from ds_gradfix.verify.frameworks import loops, workload

    job = FrameworkJob(stage=3, accumulation=1, micro_batches=1, lora=kind == "lora", only_adapters=True)
    model, config = workload.language_model(job), job.deepspeed_config()
    config["zero_optimization"][exports.GATHER_KEY] = gathers
    if kind == "injected":
        import peft

        model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    if kind != "full":  # Trainer 4 would crash on its empty group.
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.1, "warmup_max_lr": 0.1}}
    return loops.train(job, config, model)


def try_each_save(plugin, kind, gathers):
    import deepspeed
    from safetensors.torch import save_file  # Libraries bind it before the plugin is on, too.

    warnings.simplefilter("ignore")
    switch_plugin(plugin)
    model, engine, _, trainer = trained(kind, gathers)
    saves, accelerator = Saves(model), trainer.accelerator
    run, trainable = saves.run, [param for param in model.parameters() if param.requires_grad]

    def as_accelerates_docs_say(folder):
        state_dict = accelerator.get_state_dict(engine)
        for turn in range(2):  # The other rank comes last, which is the worst case.
            if turn == probe.rank():
                model.save_pretrained(folder, is_main_process=saves.is_first, state_dict=state_dict)
            torch.distributed.barrier()

    def as_openrlhf_does(folder):
        state_dict = engine._zero3_consolidated_16bit_state_dict()
        if saves.is_first:
            model.save_pretrained(folder)
        del state_dict

    def while_gathered(folder):
        with deepspeed.zero.GatheredParameters(trainable):
            if saves.is_first:
                model.save_pretrained(folder)
                torch.save(model.state_dict(), f"{folder}/model.bin")

    def as_llava_does(folder):
        with deepspeed.zero.GatheredParameters(trainable):
            state_dict = {key: each.detach().clone() for key, each in model.named_parameters() if each.requires_grad}
        if saves.is_first:
            model.save_pretrained(folder, state_dict=state_dict)

    if plugin is not None:  # On stock, the ranks' writes would collide.
        run("save_pretrained on all ranks", model.save_pretrained)
    run("save_16bit_model", engine.save_16bit_model)
    if not gathers:  # With the key, the call is stock's.
        run("accelerator.save_model", lambda folder: accelerator.save_model(engine, folder))
    run("Trainer.save_model", trainer.save_model)
    run("Trainer's checkpoint", lambda folder: trainer.save_model(folder, _internal_call=True))
    run("save_state", lambda folder: accelerator.save_state(folder) and None)
    run("accelerate's recipe", as_accelerates_docs_say)
    run("OpenRLHF's recipe", as_openrlhf_does)
    run("while gathered", while_gathered)
    run("LLaVA's recipe", as_llava_does)
    alone = functools.partial(run, alone=True)
    alone("save_pretrained", model.save_pretrained)
    alone("torch.save", lambda folder: torch.save(model.state_dict(), f"{folder}/model.bin"))
    alone("save_file", lambda folder: save_file(model.state_dict(), f"{folder}/model.safetensors"))
    alone("accelerator.save", lambda folder: accelerator.save(model.state_dict(), f"{folder}/a.safetensors", True))
    return saves.results, saves.texts


def on_ranks_with_libraries(work, *args):
    trial.prepare_cpu()
    trial.import_libraries(FrameworkJob(lora=True))
    return on_ranks(work, *args, seconds=180)


@pytest.mark.long
@pytest.mark.any_stack
@pytest.mark.parametrize(("kind", "gathers"), [("full", False), ("full", True), ("lora", False), ("injected", True)])
def test_each_save_writes_the_weights_or_refuses(kind, gathers):
    results, texts = on_ranks_with_libraries(try_each_save, {}, kind, gathers)
    expected = dict.fromkeys(results, "weights")
    expected.update(dict.fromkeys(ON_ONE_RANK, REFUSED), save_state="no weights, checkpoint")
    if not gathers:  # Callers still get stock's answer, and Trainer still falls back to a checkpoint.
        expected["save_16bit_model"] = "weights, False, warning"
        expected["accelerator.save_model"] = "weights, ValueError, warning"
        expected["accelerate's recipe"] = "nothing, ValueError"
        if kind == "full" or IS_4:
            expected["Trainer.save_model"] = "weights, checkpoint"
            expected["Trainer's checkpoint"] = "no weights, checkpoint" if kind == "full" else "weights, checkpoint"
    assert results == expected
    for name in ON_ONE_RANK:
        assert "ZeRO-3" in texts[name] and "get_state_dict(engine)" in texts[name] and "disable=" in texts[name]


@pytest.mark.any_stack
def test_stock_is_wrong_in_these_saves():
    results, _ = on_ranks_with_libraries(try_each_save, None, "lora", False)
    assert {results[name] for name in (*ON_ONE_RANK, "OpenRLHF's recipe")} == {"placeholders"}
    assert results["Trainer.save_model"] == ("incomplete, checkpoint" if IS_4 else "weights")
    assert results["save_16bit_model"] == "nothing, False"
    assert results["while gathered"] == results["LLaVA's recipe"] == "weights"


def try_special_cases():
    import deepspeed

    from ds_gradfix.verify.frameworks import workload

    ds_gradfix.apply()
    model = workload.language_model(FrameworkJob())
    model.lm_head.requires_grad_(False)
    stepped = [param for name, param in model.named_parameters() if param.requires_grad and "embed" not in name]
    engine = probe.build(Case(stage=3), model, torch.optim.SGD(stepped, 0.1), model_parameters=stepped)
    saves, tokens = Saves(model), torch.arange(8)[None]
    run, alone = saves.run, functools.partial(saves.run, alone=True)

    def step():
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()

    def write(folder, content=None):
        torch.save(model.state_dict() if content is None else content, f"{folder}/model.bin")

    def only_what_trains(folder):
        with deepspeed.zero.GatheredParameters(stepped):
            if saves.is_first:
                write(folder)
                model.save_pretrained(folder)

    step()
    run("frozen weights left out", only_what_trains)
    alone("copies", lambda folder: write(folder, {"model": {k: v.clone() for k, v in engine.state_dict().items()}}))
    alone("a submodule", lambda folder: write(folder, [model.model.layers[0].state_dict()]))
    alone("only frozen weights", lambda folder: write(folder, model.lm_head.state_dict()))
    alone("another empty tensor", lambda folder: write(folder, {"weight": torch.empty(0)}))
    alone("to memory", lambda folder: torch.save(model.state_dict(), io.BytesIO()))
    shard = {"model": model.state_dict(), "optimizer": engine.optimizer.state_dict()}
    alone("with the optimizer's shard", lambda folder: torch.save(shard, f"{folder}/shard.pt"))
    alone("save_16bit_model on one rank", engine.save_16bit_model)
    with shadowed(exports, LARGEST_GATHER=100):
        run("save_16bit_model without room", engine.save_16bit_model)
        run("save_pretrained without room", model.save_pretrained)
    run("save_16bit_model that fails", lambda folder: engine.save_16bit_model(folder, "absent/model.bin"))

    held = engine._zero3_consolidated_16bit_state_dict()
    with deepspeed.zero.GatheredParameters(stepped, modifier_rank=0), torch.no_grad():
        stepped[0][-1] += 1
    alone("an edit after the script's gather", model.save_pretrained)
    del held

    with shadowed(placeholder_save, SECONDS_AT_STAKE=0):
        alone("unsaved training, torch.save", write)
        alone("unsaved training, save_pretrained", model.save_pretrained)
        ds_gradfix.apply(strict=True)
        alone("unsaved training, strict", write)
        ds_gradfix.apply(strict=False)
        engine.save_checkpoint(str(scratch_folder() / "checkpoint"))
        alone("saved training", write)
    if messages.is_first_rank():
        with pytest.raises(ds_gradfix.GradfixError, match="could not save"):
            Engine(engine).raise_if_stopped()  # The next step would.
    ds_gradfix.apply(observe=True)
    alone("observe, save_pretrained", model.save_pretrained)
    run("observe, save_16bit_model", engine.save_16bit_model)
    ds_gradfix.apply(observe=False, disable=["placeholder-save"])
    alone("disabled", write)
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save  # A script may hand it to another process.
    return saves.results, saves.texts


@pytest.mark.any_stack
def test_what_is_let_through_and_when_an_error_would_lose_training():
    results, texts = on_ranks_with_libraries(try_special_cases)
    assert results == {
        "frozen weights left out": "placeholders",
        "copies": REFUSED,
        "a submodule": REFUSED,
        "only frozen weights": "placeholders, warning",
        "another empty tensor": "placeholders",
        "to memory": "nothing",
        "with the optimizer's shard": "no weights",
        "save_16bit_model on one rank": "nothing, False, warning",
        "save_16bit_model without room": "nothing, False, warning",
        "save_pretrained without room": REFUSED,
        "save_16bit_model that fails": "nothing, False, warning",
        "an edit after the script's gather": REFUSED,
        "unsaved training, torch.save": "placeholders, warning",
        "unsaved training, save_pretrained": "no weights, warning",
        "unsaved training, strict": REFUSED,
        "saved training": REFUSED,
        "observe, save_pretrained": "placeholders, warning",
        "observe, save_16bit_model": "nothing, False, warning",
        "disabled": "placeholders",
    }
    assert "would stop the run here" in texts["observe, save_pretrained"]
    assert "HAS SAVED NOTHING" in texts["save_16bit_model on one rank"]


def train_in_bf16(with_saves):
    """It saves in the middle of each accumulation, and after an evaluation, whose prefetches may be under way."""
    from safetensors.torch import load_file

    from ds_gradfix.verify.frameworks import workload

    ds_gradfix.apply(audit_every=1)
    rendezvous.PATIENCE_SECONDS = 30
    model, folder = workload.language_model(FrameworkJob()), scratch_folder()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.config.tie_word_embeddings = True
    model.model.register_buffer("count", torch.arange(3))
    model.model.norm.requires_grad_(False)
    engine = probe.build(Case(stage=3, precision="bf16", accumulation=2, zero={"stage3_max_reuse_distance": 0}), model)
    with captured_messages() as said:
        for micro in range(4):
            tokens = torch.arange(8)[None] + micro + probe.rank()
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
            with torch.no_grad():
                engine(input_ids=tokens)
            if with_saves:
                model.save_pretrained(folder)
                engine.save_16bit_model(str(folder))
    weights = {key: trial._full_weight(param) for key, param in model.named_parameters()}
    if with_saves:
        saved, whole = load_file(folder / "model.safetensors"), {**weights, "model.count": torch.arange(3)}
        assert saved.keys() == whole.keys() and all(saved[key].equal(whole[key]) for key in saved)
        ours = torch.load(folder / "pytorch_model.bin")
        assert ours.keys() == model.state_dict().keys() and all(ours[key].equal(whole[key]) for key in whole)
        if "exclude_frozen_parameters" in inspect.signature(engine.save_16bit_model).parameters:
            engine.save_16bit_model(str(folder), "trained.bin", exclude_frozen_parameters=True)
            assert ours.keys() - torch.load(folder / "trained.bin").keys() == {"model.norm.weight"}
    return {key: each.tolist() for key, each in weights.items()}, [text for text in said if "16bit" not in text]


@pytest.mark.any_stack
def test_an_export_changes_no_training_state():
    with_saves, without = (on_ranks_with_libraries(train_in_bf16, each) for each in (True, False))
    assert with_saves == without


def save_with_lightning():
    import lightning
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    from lightning.fabric import strategies as of_fabric
    from lightning.pytorch import strategies as of_trainer
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    ds_gradfix.apply()

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(5, 5)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def strategy(library):
        class OnTheCpu(library.DeepSpeedStrategy):
            setup_environment = library.ParallelStrategy.setup_environment  # DeepSpeedStrategy's insists on CUDA.

        config = Case(stage=3).deepspeed_config()
        del config["gradient_accumulation_steps"]  # Lightning sets it.
        places = dict(cluster_environment=TorchElasticEnvironment(), parallel_devices=[torch.device("cpu", 0)] * 2)
        return OnTheCpu(config=config, **places)

    def check(task, folder):
        saved = get_fp32_state_dict_from_zero_checkpoint(folder)
        assert all(saved[key].equal(trial._full_weight(param)) for key, param in task.named_parameters())
        with pytest.raises(ds_gradfix.GradfixError, match="ZeRO-3"):
            torch.save(task.state_dict(), folder / "model.bin")

    folder, quiet = scratch_folder(), dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    with captured_messages() as said:
        trainer = lightning.Trainer(strategy=strategy(of_trainer), max_steps=1, accelerator="cpu", devices=2, **quiet)
        trainer.fit(task := Task(), torch.utils.data.DataLoader(torch.ones(16, 5), batch_size=2))
        trainer.save_checkpoint(folder / "trainer", weights_only=True)
        check(task, folder / "trainer")
        fabric, task = lightning.Fabric(strategy=strategy(of_fabric), accelerator="cpu", devices=2), Task()
        fabric.launch()
        model, _ = fabric.setup(task, task.configure_optimizers())
        fabric.save(folder / "fabric", {"model": model})
        check(task, folder / "fabric")
    return said


def test_lightnings_and_fabrics_saves_are_deepspeeds_checkpoints_and_hold_the_weights():
    assert on_ranks(save_with_lightning, seconds=120) == []


def test_a_library_that_is_in_the_middle_of_importing_deepspeed_is_hooked_later():
    def work():
        ds_gradfix.unapply()
        half_built = sys.modules["peft.peft_model"] = types.ModuleType("peft.peft_model")
        with captured_messages() as said:
            ds_gradfix.apply()
            half_built.PeftModel = type("PeftModel", (), {"save_pretrained": lambda self: None})
            probe.build(Case(ranks=1), probe.make_model((4,)))
        return said, hasattr(half_built.PeftModel.save_pretrained, "__wrapped__")

    assert on_ranks(work, ranks=1) == ([], True)


def save_adapter_with_embedding():
    import peft
    from safetensors.torch import load_file

    from ds_gradfix.verify.frameworks import workload

    switch_plugin({})
    base = workload.language_model(FrameworkJob())
    wanted = base.lm_head.weight.detach().clone()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["lm_head"]))
    with captured_messages() as warnings:
        engine = probe.build(Case(stage=3, zero={"stage3_param_persistence_threshold": 0}), model)
        engine.module.save_pretrained(str(scratch_folder() / "saved"))
    torch.distributed.barrier()
    saved = load_file(scratch_folder() / "saved" / "adapter_model.safetensors")
    assert not warnings and saved["base_model.model.lm_head.base_layer.weight"].equal(wanted)


def test_an_adapters_file_gets_the_frozen_embedding_that_peft_puts_into_it():
    on_ranks_with_libraries(save_adapter_with_embedding)


def test_a_checkpoints_model_file_may_be_saved_again():
    """ds_to_universal does so, and a script may call it while its engine lives."""

    def work():
        ds_gradfix.apply()
        engine = probe.build(Case(stage=3), probe.make_model((40,)))
        engine.save_checkpoint(str(scratch_folder()), "tag")
        path = scratch_folder() / "tag" / f"zero_pp_rank_{probe.rank()}_mp_rank_00_model_states.pt"
        with captured_messages() as warnings:
            torch.save({**torch.load(path, weights_only=False), "epoch": 1}, path)
        saved = torch.load(path, weights_only=False)
        return saved["epoch"], [each.numel() for each in saved["module"].values()], warnings

    assert on_ranks(work) == (1, [0], [])
