"""The values that a config's settings can take in a run. `check` plans them all, and `verify` picks one."""

import itertools
from typing import Any

from ..compat import config_rules as rules
from ..run_info import Precision, lookup
from .values import AUTO, Config

MANY_STEPS = 3  # This stands for any longer accumulation, as it has a first, a middle and a last micro-batch.
EITHER = (False, True)


def setting(config: Config, path: str, default: Any) -> Any:
    """Read a key that no framework fills in. DeepSpeed takes its "auto" for the default."""
    value = lookup(config, path, default)
    return default if value == AUTO else value


def switch(config: Config, path: str) -> tuple[bool, ...]:
    value = lookup(config, path, False)
    return EITHER if value == AUTO else (bool(value),)


def stages(config: Config) -> tuple[int, ...]:
    stage = lookup(config, "zero_optimization.stage", config.get("zero_optimization") is True)
    return (0, 1, 2, 3) if stage == AUTO else (int(stage),)


def precisions(config: Config) -> tuple[str, ...]:
    bf16_section = "bf16" if config.get("bf16") is not None else "bfloat16"
    names = {(False, False): "fp32", (True, False): "fp16", (False, True): "bf16"}
    pairs = set(itertools.product(switch(config, "fp16.enabled"), switch(config, f"{bf16_section}.enabled")))
    if pairs == {(True, True)}:
        raise rules.Refused("fp16 and bf16 are both enabled. Turn one of them off.")
    return tuple(name for pair, name in names.items() if pair in pairs)


def autocast_precision(config: Config) -> Precision:
    """Without a dtype DeepSpeed scales no loss, and so behaves as for bf16."""
    return "fp16" if rules.DTYPES[lookup(config, "torch_autocast.dtype", "bf16")] == "fp16" else "bf16"


def offload_devices(config: Config) -> tuple[str, ...]:
    default = "cpu" if setting(config, "zero_optimization.cpu_offload", False) else "none"
    device = lookup(config, "zero_optimization.offload_optimizer.device", default)
    return ("none", "cpu") if device == AUTO else (device,)


def accumulation_steps(config: Config) -> tuple[int, ...]:
    steps, total, micro = map(
        config.get, ("gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu")
    )
    if steps is not None and steps != AUTO:
        return (int(steps),)
    if steps is None and (total is None or micro is None or total == AUTO):
        return (1,)  # accelerate writes that in, whatever the script asks for.
    if total is None or micro is None or AUTO in (total, micro):
        return (1, 2, MANY_STEPS)
    # DeepSpeed shares this ratio out between accumulation and the ranks, whose number no config holds.
    ratio = max(int(total // micro), 1)
    return tuple(sorted({1, 2 if ratio % 2 == 0 else 1, ratio}))
