"""What each release makes of a config: its defaults, its choice of wrapper, and what it refuses."""

from collections.abc import Mapping
from typing import Any

from ..run_info import Family, OptimizerKind, Precision
from ..versions import within

DTYPES: dict[str, Precision] = {
    **dict.fromkeys(("fp32", "float32", "torch.float32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "float16", "torch.float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16"), "bf16"),
}
# The first two rows are DeepSpeed's own, and it looks up the rest in torch.optim.
OPTIMIZER_TYPES = (
    *("Adam", "AdamW", "Adagrad", "Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD"),
    *("OneBitAdam", "OneBitLamb", "ZeroOneAdam"),
    *("Adadelta", "Adafactor", "Adamax", "ASGD", "LBFGS", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
)
FUSED_ADAM = "fusedadam"
CPU_ADAM = "deepspeedcpuadam"
LAST_WITH_ONEBIT = "0.19.6"
# These parameters end a 1-bit optimizer's warm-up.
FREEZE_KEYS = {"onebitadam": "freeze_step", "onebitlamb": "freeze_step", "zerooneadam": "var_freeze_step"}
DEFAULT_FREEZE_STEP = 100_000
# These settings swap in an optimizer with a step of its own, which no adapter covers.
OTHER_OPTIMIZERS = {
    "amp.enabled": "Apex amp",
    "zero_optimization.zenflow": "ZenFlow",
    "zero_optimization.reflow": "Reflow",
    "zero_optimization.offload_optimizer.super_offload": "SuperOffload",
}
# A checkpoint's first file has one of these names, the second under ZeRO-3. It holds the release, config and steps.
FIRST_MODEL_FILES = ("mp_rank_00_model_states.pt", "*zero_pp_rank_0_mp_rank_00_model_states.pt")
CHECKPOINT_KEYS = ("ds_version", "ds_config", "global_steps")


class Refused(Exception):
    """deepspeed.initialize() raises for this combination. The message says why."""


def default_clip_limit(release: str) -> float:
    return 0.0 if within(release, "<0.19.3") else 1.0


def default_overlap_comm(stage: int) -> bool:
    return stage == 3


def default_accumulation_precision(release: str, precision: Precision, stage: int) -> Precision:
    return "fp32" if precision == "bf16" and stage == 0 and within(release, "<0.17.6") else precision


def refuses_unknown_keys(release: str, section: str) -> bool:
    """In any other section, DeepSpeed silently ignores an unknown key."""
    if section in ("fp16", "bf16"):
        return not within(release, "<0.17.1")
    return section.startswith(("zero_optimization", "tensorboard", "wandb", "csv_monitor"))


def optimizer_class(name: str, params: Mapping[str, Any], offload: bool) -> str:
    """Names the class that DeepSpeed builds for the config's optimizer type, in lower case as in Run.optimizer."""
    name = name.lower()
    if name in ("adam", "adamw"):
        if params.get("torch_adam"):
            return "adamw" if params.get("adam_w_mode", True) else name
        return CPU_ADAM if offload else FUSED_ADAM
    if name in ("adagrad", "lion") and offload:
        return f"deepspeedcpu{name}"
    return f"fused{name}" if name in ("lamb", "lion") else name


def require_optimizer(release: str, optimizer: str, stage: int) -> None:
    kind = OptimizerKind.of(optimizer)
    if kind.compresses and not within(release, f"<={LAST_WITH_ONEBIT}"):
        raise Refused(f"The 1-bit optimizers were removed after {LAST_WITH_ONEBIT}. Use Adam, or an older DeepSpeed.")
    if kind.compresses and stage > 0:
        raise Refused("The 1-bit optimizers do not work with ZeRO. Set zero_optimization.stage to 0, or use Adam.")
    if kind is OptimizerKind.MUON and stage == 3 and within(release, ">=0.17.6,<0.18.9"):
        raise Refused("Muon works with ZeRO-3 only from DeepSpeed 0.18.9. Use ZeRO-2.")


def require_autocast(release: str, precision: Precision) -> None:
    if precision != "fp32" and within(release, "<0.18.3"):
        raise Refused(f"torch_autocast and {precision} go together only from DeepSpeed 0.18.3. Turn one of them off.")


def wrapper_family(
    release: str,
    stage: int,
    precision: Precision,
    accumulation: Precision,
    offload_device: str,
    optimizer: str,
    pipeline: bool,
) -> Family:
    wide_bf16 = (precision, accumulation) == ("bf16", "fp32")
    half = Family.FUSED if optimizer in (FUSED_ADAM, "onebitadam", "zerooneadam") else Family.UNFUSED
    # These releases give two wrappers the same tag, so that BF16_Optimizer is never chosen.
    bf16 = half if within(release, ">=0.17.6,<0.18.5") else Family.BF16
    if pipeline and stage > 1:
        raise Refused("A pipeline does not work with ZeRO-2 or ZeRO-3. Set zero_optimization.stage to 0 or 1.")
    if stage == 1 and wide_bf16 and offload_device != "cpu":
        return bf16
    if stage > 0:
        return Family.ZERO3 if stage == 3 else Family.ZERO12
    if wide_bf16 and within(release, "<0.18.5"):
        return bf16
    if precision != accumulation:
        raise Refused(
            f"Without ZeRO, {precision} weights cannot accumulate gradients in {accumulation}. "
            "Remove data_types.grad_accum_dtype, or use ZeRO."
        )
    if precision == "fp32":
        return Family.PLAIN
    if precision == "bf16" and pipeline and not within(release, "<0.12.5"):
        return bf16
    if precision == "bf16" and within(release, "<0.17.6"):
        raise Refused("Without ZeRO, bf16 must accumulate gradients in fp32. Remove data_types.grad_accum_dtype.")
    return half
