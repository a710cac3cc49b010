"""Brings a parsed tree into one form, and refuses values from which no run can be told."""

import math
import re
import sys
from collections.abc import Callable
from typing import Any

from ..compat.config_rules import DTYPES
from ..run_info import lookup
from .errors import MAX_DEPTH, TOO_DEEP, ConfigError, clipped, listed, quoted

AUTO = "auto"
Config = dict[str, Any]

_NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_TEXT_KEY = re.compile(r"(^|_)(name|path|dir|project|group|team|workspace|key|comment)$")
_SWITCHES = {"true": True, "false": False}


def put(config: Config, path: str, value: object) -> None:
    *sections, key = path.split(".")
    for section in sections:
        if config.get(section) is None:
            config[section] = {}
        config = config[section]
    config[key] = value


def left_open(zero: Config) -> Config:
    """Return a config with this ZeRO section, and "auto" for all that a framework fills in."""
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    precisions = {name: {"enabled": AUTO} for name in ("fp16", "bf16")}
    return {"zero_optimization": zero, **precisions, **dict.fromkeys(keys, AUTO)}


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and not math.isnan(value)


def normalise(tree: Config, notes: list[str]) -> Config:
    """Convert numbers and booleans that are written as strings, except under keys that take text, such as a name."""
    numbers: list[str] = []
    switches: list[str] = []

    def visit(node: object, path: tuple[str, ...], depth: int) -> Any:
        if isinstance(node, (dict, list, tuple)) and depth > MAX_DEPTH:
            raise ConfigError(f"{TOO_DEEP}.")
        if isinstance(node, dict):
            names = [str(visit(key, path, depth) if isinstance(key, int) else key) for key in node]
            return {name: visit(value, (*path, name), depth + 1) for name, value in zip(names, node.values())}
        if isinstance(node, (list, tuple)):
            return [visit(item, path, depth + 1) for item in node]
        if isinstance(node, int) and abs(node) > sys.float_info.max:
            raise ConfigError(f"{clipped('.'.join(path))}: the number is too large.")
        if node is None or isinstance(node, (int, float)):
            return node
        if not isinstance(node, str):  # YAML also has dates, sets and bytes.
            return f"<{type(node).__name__}>"
        word = node.strip().lower()
        if _TEXT_KEY.search(path[-1]):
            return node
        if word in _SWITCHES:
            switches.append(".".join(path))
            return _SWITCHES[word]
        if _NUMBER.fullmatch(word):
            numbers.append(".".join(path))
            return int(word) if len(word) < 20 and word.lstrip("+-").replace("_", "").isdigit() else float(word)
        return node

    config: Config = visit(tree, (), 1)
    if numbers:
        notes.append(
            f"Numbers written as strings: {listed(numbers)}. "
            "Hugging Face converts none of them, and DeepSpeed fails on most. Write plain numbers."
        )
    if switches:
        notes.append(
            f"true or false written as a string: {listed(switches)}. "
            'DeepSpeed takes "false" for true in some places. Write it in lower case, without quotes.'
        )
    return config


def is_count(value: Any) -> bool:
    return is_number(value) and 1 <= value < math.inf and value == int(value)


# A rule tests a value, and says in words what it accepts.
_Rule = tuple[Callable[[Any], bool], str]
_SECTION: _Rule = (lambda value: isinstance(value, dict), "a section in braces")
_SWITCH: _Rule = (lambda value: value in (True, False, AUTO), "true or false")
_COUNT: _Rule = (lambda value: value == AUTO or is_count(value), "a whole number from 1 up")
_AMOUNT: _Rule = (lambda value: value == AUTO or is_number(value), "a number")
_DTYPE: _Rule = (lambda value: isinstance(value, str) and value in DTYPES, "fp32, fp16 or bf16")
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "torch_autocast", "data_types", "optimizer"), _SECTION),
    **dict.fromkeys(("fp16.enabled", "bf16.enabled", "bfloat16.enabled", "torch_autocast.enabled"), _SWITCH),
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), _COUNT),
    "fp16.loss_scale": _AMOUNT,
    "gradient_predivide_factor": _AMOUNT,
    "data_types.grad_accum_dtype": _DTYPE,
    "torch_autocast.dtype": _DTYPE,
    "optimizer.type": (lambda value: isinstance(value, str), "an optimizer's name"),
    "optimizer.params": _SECTION,
    "zero_optimization": (lambda value: isinstance(value, (dict, bool)), _SECTION[1]),
    "zero_optimization.stage": (lambda value: value in (0, 1, 2, 3, AUTO), "0, 1, 2 or 3"),
    "zero_optimization.overlap_comm": _SWITCH,
    "zero_optimization.contiguous_gradients": _SWITCH,
    "zero_optimization.reduce_scatter": _SWITCH,
    "zero_optimization.cpu_offload": _SWITCH,
    "zero_optimization.offload_optimizer": (lambda value: value == AUTO or isinstance(value, dict), _SECTION[1]),
    "zero_optimization.offload_optimizer.device": (
        lambda value: value in ("none", "cpu", "nvme", AUTO),
        '"none", "cpu" or "nvme"',
    ),
}


def validate(config: Config) -> None:
    for path, (accepts, wanted) in _RULES.items():
        value = lookup(config, path)
        if value is not None and not accepts(value):
            raise ConfigError(f"{path} is {quoted(value)}, but takes {wanted}.")
