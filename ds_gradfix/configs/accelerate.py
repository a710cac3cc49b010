"""Builds the DeepSpeed config that accelerate makes of its launch config."""

from __future__ import annotations

from ..run_info import lookup
from .errors import ConfigError, listed, quoted
from .values import AUTO, Config, left_open, put

SECTION, FILE_KEY = "deepspeed_config", "deepspeed_config_file"
# accelerate copies each of these keys to a place in DeepSpeed's config.
_PLACES = {
    "zero_stage": "zero_optimization.stage",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_optimizer_nvme_path": "zero_optimization.offload_optimizer.nvme_path",
    "offload_param_device": "zero_optimization.offload_param.device",
    "offload_param_nvme_path": "zero_optimization.offload_param.nvme_path",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
}
_LAUNCH_KEYS = ("hostfile", "multinode_launcher", "exclusion_filter", "inclusion_filter", "moe_layer_cls_names")
KEYS = (*_PLACES, FILE_KEY, "zero3_init_flag", *(f"deepspeed_{name}" for name in _LAUNCH_KEYS))
# YAML reads an unquoted "no" as false.
_PRECISIONS = {"no": None, "false": None, "fp16": "fp16", "bf16": "bf16", "fp8": "bf16"}


def is_launch_config(tree: Config) -> bool:
    return any(key in tree for key in (SECTION, "distributed_type", "compute_environment"))


def section_of(launch: Config) -> Config:
    kind, section = launch.get("distributed_type", "DEEPSPEED"), lookup(launch, SECTION, {})
    if not isinstance(section, dict):
        raise ConfigError(f"{SECTION} is {quoted(section)}, but takes indented keys such as zero_stage.")
    if str(kind).upper() != "DEEPSPEED":
        raise ConfigError(f"this accelerate config does not use DeepSpeed: distributed_type is {quoted(kind)}.")
    return section


def build_config(launch: Config, named: Config | None, notes: list[str]) -> Config:
    """`named` is the content of deepspeed_config_file. What a flag or Trainer may still set stays "auto"."""
    given = {key: value for key, value in section_of(launch).items() if key in _PLACES and value is not None}
    mixed = launch.get("mixed_precision")
    if mixed is not None and str(mixed).lower() not in _PRECISIONS:
        raise ConfigError(f"mixed_precision is {quoted(mixed)}, but takes no, fp16, bf16 or fp8.")
    if named is None:
        config = left_open({"stage": 2})
    else:
        config = named
        if clashes := [*given, *(["mixed_precision"] if mixed is not None else [])]:
            notes.append(f"accelerate refuses {listed(clashes)} beside deepspeed_config_file. Set it in the JSON file.")
    for key, value in given.items():
        if named is None or lookup(config, _PLACES[key]) == AUTO:
            put(config, _PLACES[key], value.lower() if key.endswith("device") and isinstance(value, str) else value)
    if mixed is not None:
        for precision in ("fp16", "bf16"):
            if lookup(config, f"{precision}.enabled", AUTO) == AUTO:
                put(config, f"{precision}.enabled", _PRECISIONS[str(mixed).lower()] == precision)
    return config
