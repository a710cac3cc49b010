"""Reads a recipe of LLaMA-Factory, axolotl, ms-swift or TRL: its DeepSpeed config, the "auto" values and the model."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from ..run_info import Recipe, lookup
from .errors import ConfigError, quoted
from .values import AUTO, Config, is_count, is_number, left_open, put

KEY = "deepspeed"
# Recipes share keys such as bf16 and optimizer with DeepSpeed, but none of these.
DEEPSPEED_ONLY_KEYS = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
_MODEL_KEYS = ("model_name_or_path", "base_model", "model")
# Each preset of ms-swift has a stage, and the sections that it offloads to the CPU.
_PRESETS: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"zero{stage}": (stage, ()) for stage in range(4)},
    "zero2_offload": (2, ("offload_optimizer",)),
    "zero3_offload": (3, ("offload_optimizer", "offload_param")),
}
_PRECISION_KEYS = {"bf16": ("bf16", "pure_bf16", "bfloat16"), "fp16": ("fp16", "float16")}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# LLaMA-Factory keeps Trainer's defaults. The others choose by the model and the hardware.
_TRAINER_DEFAULTS = {"gradient_accumulation_steps": 1, "max_grad_norm": 1.0, "bf16": False, "fp16": False}
# These name the way of tuning in LLaMA-Factory, in axolotl, and in ms-swift from version 4 back to version 2.
_TUNER_KEYS = ("finetuning_type", "adapter", "tuner_type", "train_type", "sft_type")


def is_recipe(tree: Config) -> bool:
    """A key such as "model" is not enough to tell, since a DeepSpeed config may hold a script's own keys too."""
    if isinstance(tree.get(KEY), (str, dict)):
        return "zero_optimization" not in tree
    names_model = any(isinstance(tree.get(key), str) for key in _MODEL_KEYS)
    return (names_model or KEY in tree) and not any(key in tree for key in DEEPSPEED_ONLY_KEYS)


def named_config(recipe: Config) -> Config | str:
    """Return the config itself, or the path or JSON that stands for it."""
    value = recipe.get(KEY)
    if not value:
        raise ConfigError(
            f"this recipe has no {KEY} key. If the job gets DeepSpeed from the command line or from accelerate's "
            "config, check that file."
        )
    if not isinstance(value, (dict, str)):
        raise ConfigError(f"{KEY} is {quoted(value)}, but takes a path, a mapping or one of {', '.join(_PRESETS)}.")
    if isinstance(value, dict) or value not in _PRESETS:
        return value
    stage, offloads = _PRESETS[value]
    return left_open({"stage": stage, "overlap_comm": False, **{section: {"device": "cpu"} for section in offloads}})


def _is_llama_factory(recipe: Config) -> bool:
    return "model_name_or_path" in recipe and ("stage" in recipe or "finetuning_type" in recipe)


def _with_defaults(recipe: Config) -> Config:
    defaults = _TRAINER_DEFAULTS if _is_llama_factory(recipe) else {}
    return {**defaults, **{key: value for key, value in recipe.items() if value is not None}}


def model_facts(recipe: Config) -> Recipe:
    # The second name of each pair is axolotl's.
    schedule = _first_text(recipe, "lr_scheduler_type", "lr_scheduler")
    optim = _first_text(recipe, "optim", "optimizer")
    return Recipe(_has_lora(recipe), _is_non_reentrant(recipe), "" if schedule == "linear" else schedule, optim)


def _first_text(recipe: Config, *keys: str) -> str:
    return next((value for value in map(recipe.get, keys) if isinstance(value, str)), "")


def _has_lora(recipe: Config) -> bool | None:
    if tuner := next(filter(None, map(recipe.get, _TUNER_KEYS)), None):
        return {"lora": True, "qlora": True, "full": False}.get(str(tuner))  # Other ways may freeze weights too.
    if _is_llama_factory(recipe) or recipe.get("use_peft") is True:
        return True
    return None if "model" in recipe else False  # LoRA is ms-swift's default, but other scripts have that key too.


def _is_non_reentrant(recipe: Config) -> bool | None:
    if _is_llama_factory(recipe):
        is_replaced = recipe.get("disable_gradient_checkpointing") or recipe.get("use_unsloth_gc")
        return recipe.get("use_reentrant_gc") is False and not is_replaced
    # The defaults of ms-swift and TRL change with their versions. axolotl's is off.
    is_on = lookup(recipe, "gradient_checkpointing", False if "base_model" in recipe else None)
    options = recipe.get("gradient_checkpointing_kwargs")
    if isinstance(options, str):  # Trainer's arguments take JSON too.
        with suppress(ValueError, RecursionError):
            options = json.loads(options)
    reentrant = options.get("use_reentrant") if isinstance(options, dict) else None
    if is_on is False or reentrant is True:
        return False
    return True if is_on is True and reentrant is False else None


def asked_steps(recipe: Config) -> int | None:
    steps = _with_defaults(recipe).get("gradient_accumulation_steps", AUTO)
    if steps != AUTO and not is_count(steps):
        raise ConfigError(f"gradient_accumulation_steps is {quoted(steps)}, but takes a whole number from 1 up.")
    return None if steps == AUTO else int(steps)


def fill_in_auto(config: Config, recipe: Config) -> None:
    given = _with_defaults(recipe)
    micro_batch = given.get("per_device_train_batch_size", given.get("micro_batch_size"))
    values: dict[str, Any] = {
        "gradient_accumulation_steps": asked_steps(recipe),
        "gradient_clipping": given.get("max_grad_norm"),
        "train_micro_batch_size_per_gpu": micro_batch if is_count(micro_batch) else None,
        **dict.fromkeys(("optimizer.params.lr", "scheduler.params.warmup_max_lr"), given.get("learning_rate")),
    }
    known = {path: value for path, value in values.items() if is_number(value)}
    for path, value in {**known, **_precision_switches(given)}.items():
        if lookup(config, path) == AUTO:
            put(config, path, value)


def _precision_switches(given: Config) -> dict[str, bool]:
    chosen = [name for name, keys in _PRECISION_KEYS.items() if any(given.get(key) is True for key in keys)]
    dtype = _DTYPES.get(str(given.get("torch_dtype")))
    if dtype and not chosen and given.keys().isdisjoint(_PRECISION_KEYS):
        chosen = [dtype]
    return {f"{name}.enabled": name in chosen for name in _PRECISION_KEYS if chosen or given.get(name) is False}
