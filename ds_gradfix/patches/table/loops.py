"""Training loops that DeepSpeed gets wrong, and that have no sound repair."""

from ...run_info import ZERO_FAMILIES, Family, Feature
from .rows import stop

ROWS = (
    stop(
        "ignored-clipping",
        "The script's clipping finds no gradients, and nothing else clips. DeepSpeed can only clip the 2-norm of all.",
        'Call clip_grad_norm_ on all trainable parameters with the 2-norm, or set "gradient_clipping" in the config.',
        releases=">=0.12.3",
        runs="ZeRO, BF16_Optimizer or accelerate",
        when=lambda run: run.family in (*ZERO_FAMILIES, Family.BF16) or run.framework is not None,
        feature=Feature.IGNORED_CLIPPING,
    ),
    stop(
        "two-counts",
        "DeepSpeed accumulates by the count in its config or the launch config, and the script's count is dropped.",
        "Give gradient_accumulation_steps the script's value in both configs, or \"auto\" in DeepSpeed's.",
        releases=">=0.12.3",
        runs="an accelerate loop",
        when=lambda run: run.framework is not None and not (run.under_trainer or run.framework.count_is_lost),
        feature=Feature.TWO_COUNTS,
        libraries=("accelerate",),
    ),
    stop(
        "bare-backward",
        "After a bare loss.backward() each rank trains a model of its own, or under BF16_Optimizer none does.",
        "Call engine.backward(loss).",
        releases=">=0.12.3",
        runs="no ZeRO, or BF16_Optimizer",
        when=lambda run: run.family not in ZERO_FAMILIES,
        feature=Feature.BARE_BACKWARD,
    ),
    stop(
        "bare-division",
        "A bare loss.backward() is divided by the accumulation steps at each output of an engine, so a part of this "
        "loss is divided twice or not at all.",
        "Call engine.backward(loss).",
        releases=">=0.18.3",
        runs="gradient accumulation",
        when=lambda run: run.accumulation_steps > 1 or Feature.OTHER_ENGINE in (run.features or ()),
        feature=Feature.BARE_BACKWARD_PAST_OUTPUT,
    ),
)
