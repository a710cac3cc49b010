"""What a journal may keep of a config and of free text. People share journals, so all that is not listed stays out."""

import json
import math
import numbers
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..compat.config_keys import SECTION_ALIASES, known_keys
from .format import MAX_COUNT

HIDDEN = "hidden"
_IS_HIDDEN = re.compile(rf"{HIDDEN}(:[0-9a-f]{{4}})?")
_OTHERS = "others"

# These are the only strings that are kept, in any letter case.
_WORDS = re.compile(
    r"auto|none|cpu|nvme|log|linear|sum|mean|(torch\.)?(fp16|bf16|fp32|half|b?float(16|32)?)"
    r"|(mu|cpu|fused|onebit|zeroone)?(adamw?|lamb|sgd)|adagrad|lion|muon|warmup(decay|cosine)?lr|onecycle|lrrangetest"
)
# DeepSpeed hands these sections on as they are. The names are those of its own optimizers and schedules, and torch's.
_ARGUMENT_SECTIONS = ("optimizer.params", "scheduler.params")
_ARGUMENTS = re.compile(
    r"lr|betas|eps|weight_decay|momentum|dampening|nesterov|amsgrad|maximize|foreach|fused|bias_correction|torch_adam"
    r"|adam_w_mode|decoupled_weight_decay|freeze_step|total_num_steps|warmup_(num_steps|min_lr|max_lr|min_ratio|type)"
    r"|cos_min_ratio|cycle_(min|max)_(lr|mom)|cycle_(first|second)_step_size|last_batch_iteration"
)
# What is hidden in these can change the training, so it leaves a checksum by which a diff sees a difference.
_SHAPING_TRAINING = re.compile(
    r"(optimizer|scheduler|zero_optimization|data_types|torch_autocast|amp|pipeline|(tensor|expert)_parallel|compile"
    r"|data_efficiency|curriculum_learning|progressive_layer_drop|compression_training|quantiz\w+|sparse_attention)"
    r"(\..*)?(?<!_path)"
)

_PLAIN_PATH = re.compile(r"""[("']*[\w .~+/\\-]*(?:[:,;)"'][:.,;)"']*)?""")  # Punctuation may surround it.
_WORD = re.compile(r"\S+")


def redacted_config(config: Mapping[Any, Any], with_deepspeed: bool) -> Any:
    """Without DeepSpeed, the config is the optimizer's defaults. A second pass changes nothing."""
    return _redacted(config, "" if with_deepspeed else "optimizer.params")


def _redacted(value: Any, path: str) -> Any:
    if isinstance(value, Mapping) and path in _ARGUMENT_SECTIONS:
        kept = {key: _redacted(each, f"{path}.{key}") for key, each in value.items() if _ARGUMENTS.fullmatch(str(key))}
        others = {key: each for key, each in value.items() if key not in kept}
        if list(others) == [_OTHERS] and _IS_HIDDEN.fullmatch(str(others[_OTHERS])):
            return {**kept, **others}
        return {**kept, _OTHERS: _hidden(others, path)} if others else kept
    if isinstance(value, Mapping) and (known := known_keys(SECTION_ALIASES.get(path, path))):
        return {key: _redacted(each, f"{path}.{key}".lstrip(".")) for key, each in value.items() if key in known}
    value = _as_json(value)
    is_plain = all(map(_is_plain, value)) if isinstance(value, list) else _is_plain(value)
    return value if is_plain else _hidden(value, path)


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_WORDS.fullmatch(value.lower()) or _IS_HIDDEN.fullmatch(value))
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) <= MAX_COUNT)


def _hidden(value: Any, path: str) -> str:
    """16 bits tell two values apart, and are too few to recover one from."""
    if not _SHAPING_TRAINING.fullmatch(path):
        return HIDDEN
    return f"{HIDDEN}:{zlib.crc32(json.dumps(_as_json(value), sort_keys=True).encode()) & 0xFFFF:04x}"


def _as_json(value: Any) -> Any:
    """A config may hold any object. Most print their address, so only their class counts."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_as_json, value))
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(value)
    return str(value) if type(value).__module__ == "torch" else type(value).__name__


def differing_keys(one: Any, other: Any, path: str = "") -> Iterator[str]:
    """Compares two redacted configs."""
    if isinstance(one, dict) and isinstance(other, dict):
        for key in {**one, **other}:
            yield from differing_keys(one.get(key), other.get(key), f"{path}.{key}".lstrip("."))
    elif one != other and HIDDEN not in (one, other):
        yield path


def redacted_path(path: str) -> str:
    """Keeps only a plain path. A URL's user, password and query each need a character that no plain path has."""
    return path if _PLAIN_PATH.fullmatch(path) else HIDDEN


def redacted_texts(value: Any) -> Any:
    """In each string, a word with a slash stays only if it is a plain path."""
    if isinstance(value, str):
        return _WORD.sub(lambda word: redacted_path(word[0]) if "/" in word[0] else word[0], value)
    if isinstance(value, Mapping):
        return {key: redacted_texts(each) for key, each in value.items()}
    return list(map(redacted_texts, value)) if isinstance(value, (list, tuple)) else value
