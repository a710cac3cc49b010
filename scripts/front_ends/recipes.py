"""Starts each front end inside a rank, through its own entry point and with its own options."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

STEPS, SAVED_AT, CLIP = 8, 4, 0.05

CANNOT_RESUME = ("trl-ppo",)


def _trainer_options(folder: Path, resume: bool) -> dict[str, Any]:
    options = dict(output_dir=f"{folder}/out", deepspeed=f"{folder}/deepspeed.json", max_steps=STEPS, logging_steps=1)
    options.update(per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=1e-2, max_grad_norm=CLIP)
    options.update(save_steps=SAVED_AT, report_to="none", use_cpu=True, bf16=False, optim="adamw_torch")
    return {**options, **({"resume_from_checkpoint": f"{folder}/out/checkpoint-{SAVED_AT}"} if resume else {})}


def _run_module(name: str, *arguments: object, **options: object) -> None:
    sys.argv = [
        name,
        *map(str, arguments),
        *(text for key, value in options.items() for text in (f"--{key}", str(value))),
    ]
    runpy.run_module(name, run_name="__main__")


def llama_factory(folder: Path, resume: bool) -> None:
    import transformers.processing_utils  # noqa: F401  (it must not find the stand-in)

    # It imports torchaudio for audio data, and the published builds of that need a torch with CUDA.
    sys.modules["torchaudio"] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("torchaudio", None))
    from llamafactory.train.tuner import run_exp

    own = dict(model_name_or_path=f"{folder}/model", stage="sft", do_train=True, finetuning_type="full")
    own.update(dataset="tiny", dataset_dir=str(folder), template="empty", overwrite_output_dir=not resume)
    run_exp({**own, **_trainer_options(folder, resume)})


def ms_swift(folder: Path, resume: bool) -> None:
    own = dict(model=f"{folder}/model", model_type="llama", template="default", tuner_type="full", add_version=False)
    own.update(dataset=f"{folder}/data.jsonl", torch_dtype="float32", dataloader_num_workers=0, check_model=False)
    _run_module("swift.cli.sft", **own, **_trainer_options(folder, resume), ddp_backend="gloo", fp16=False)


def axolotl(folder: Path, resume: bool) -> None:
    """With several ranks it places the model by a GPU's number, so its device map is taken out."""
    from axolotl.cli.train import do_cli
    from axolotl.loaders.model import ModelLoader

    def without_device_map(loader: Any, original: Any = ModelLoader._set_device_map_config) -> None:
        original(loader)
        loader.model_kwargs.pop("device_map", None)

    ModelLoader._set_device_map_config = without_device_map

    options = _trainer_options(folder, resume)
    recipe = {key: value for key, value in options.items() if key not in ("report_to", "use_cpu", "optim")}
    recipe.update(base_model=f"{folder}/model", micro_batch_size=recipe.pop("per_device_train_batch_size"))
    recipe.update(datasets=[{"path": f"{folder}/data.jsonl", "type": "alpaca"}], sequence_len=128, num_epochs=1)
    recipe.update(optimizer="adamw_torch", dataset_prepared_path=f"{folder}/prepared", dataset_num_proc=1)
    path = folder / f"recipe-{os.getpid()}.yaml"
    path.write_text(json.dumps(recipe))
    do_cli(str(path))


def _trl(method: str) -> Callable[[Path, bool], None]:
    def run(folder: Path, resume: bool) -> None:
        import datasets
        import transformers
        import trl

        def reward(completions: list[str], **given: object) -> list[float]:
            return [float(sum(map(ord, text)) % 7) for text in completions]

        rows = map(json.loads, (folder / "data.jsonl").read_text().splitlines())
        columns = {"SFT": ("completion",), "DPO": ("chosen", "rejected"), "GRPO": ()}[method]
        answers = ((row["instruction"], (f" {row['output']}", " l k")) for row in rows)
        data = datasets.Dataset.from_list(
            [{"prompt": prompt, **dict(zip(columns, texts))} for prompt, texts in answers]
        )
        options = _trainer_options(folder, resume)
        own = dict(num_generations=2, max_completion_length=4) if method == "GRPO" else {}
        arguments = getattr(trl, f"{method}Config")(**options, **own)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
        more = {"reward_funcs": reward} if method == "GRPO" else {}
        trainer = getattr(trl, f"{method}Trainer")(model=model, args=arguments, train_dataset=data, **more)
        trainer.train(resume_from_checkpoint=options.get("resume_from_checkpoint"))

    return run


def trl_ppo(folder: Path, resume: bool) -> None:
    """Newer versions of TRL have no PPO. It prepares its own engine, and cannot resume."""
    import datasets
    import transformers
    import trl

    def scorer() -> Any:
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1)

    own = dict(total_episodes=STEPS * 8, num_ppo_epochs=1, response_length=4, num_sample_generations=0)
    options = _trainer_options(folder, False)
    # It takes DeepSpeed only from what `accelerate launch` sets.
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=options.pop("deepspeed"))
    arguments = trl.PPOConfig(**options, **own, local_rollout_forward_batch_size=2)
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(folder / "model") for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model", padding_side="left")
    data = datasets.Dataset.from_dict({"input_ids": [[4 + n % 7, 5 + n % 3] for n in range(64)]})
    trl.PPOTrainer(arguments, tokenizer, policy, reference, scorer(), data, scorer(), eval_dataset=data).train()


def openrlhf(folder: Path, resume: bool) -> None:
    """It needs CUDA and flash-attn, so unlike the others it runs with those calls replaced."""
    import functools
    from unittest import mock

    import torch
    from torch.distributed import device_mesh

    def on_cpu(original: Any, device: str, *args: Any, **kwargs: Any) -> Any:
        return original("cpu", *args, **kwargs)

    device_mesh.init_device_mesh = functools.partial(on_cpu, device_mesh.init_device_mesh)
    torch.cuda.set_device, torch.cuda.synchronize = lambda *args: None, lambda *args: None
    torch.cuda.current_device = lambda: "cpu"
    import transformers.modeling_utils  # noqa: F401  (it must not find the stand-ins)

    names = ("flash_attn", "flash_attn.bert_padding", "flash_attn.utils", "flash_attn.utils.distributed")
    sys.modules.update({name: mock.MagicMock(__spec__=mock.Mock()) for name in names})
    options = {
        "model.model_name_or_path": f"{folder}/model",
        "data.dataset": f"{folder}/data.jsonl",
        "data.input_key": "instruction",
        "data.output_key": "output",
        "data.max_samples": STEPS * 8,
        "train.max_epochs": 1,
        "train.batch_size": 8,
        "train.micro_batch_size": 2,
        "ds.attn_implementation": "eager",
        "ckpt.output_dir": f"{folder}/out",
        "ckpt.path": f"{folder}/checkpoints",
        "ckpt.save_steps": STEPS - 3,
        "max_norm": CLIP,
    }
    flags = ["--ckpt.load_enable"] if resume else []
    _run_module("openrlhf.cli.train_sft", *flags, **options)


# Each front end has an environment (None for this one), a distribution, and a function that starts it.
RECIPES: dict[str, tuple[str | None, str, Callable[[Path, bool], None]]] = {
    "llama-factory": ("llama-factory", "llamafactory", llama_factory),
    "ms-swift": ("ms-swift", "ms-swift", ms_swift),
    "trl-sft": (None, "trl", _trl("SFT")),
    "trl-dpo": (None, "trl", _trl("DPO")),
    "trl-grpo": (None, "trl", _trl("GRPO")),
    "trl-ppo": ("llama-factory", "trl", trl_ppo),
    "axolotl": ("axolotl", "axolotl", axolotl),
    "openrlhf": ("openrlhf", "openrlhf", openrlhf),
}
