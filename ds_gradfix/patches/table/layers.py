"""Defects in DeepSpeed's own layers and losses."""

from ...run_info import Feature, Symptom
from ..patch import Affected
from .rows import notice

ROWS = (
    notice(
        "tiled-loss",
        "TiledFusedLogitsLoss gives the head a gradient that ignores the accumulation steps and the loss scale.",
        "Use bf16 without accumulation, freeze the head, or use an ordinary loss.",
        releases=">=0.17.4",
        runs="TiledFusedLogitsLoss with accumulation or in fp16",
        when=lambda run: run.accumulation_steps > 1 or "fp16" in (run.precision, run.autocast),
        feature=Feature.TILED_LOSS,
        symptoms=(Symptom.ACCUMULATION_COUNT, Symptom.LOSS_SCALE),
    ),
    notice(
        "tiled-batch",
        "The gradients of a tiled layer land on the wrong tokens.",
        "Use a micro-batch of 1, or DeepSpeed 0.17.3 or later.",
        releases=">=0.17.0,<=0.17.2",
        runs="tiled layers with a micro-batch over 1",
        when=lambda run: run.setting("train_micro_batch_size_per_gpu") != 1,
        feature=Feature.TILED_COMPUTE,
    ),
    notice(
        "sequence-exchange",
        "DistributedAttention mixes up samples, tokens or heads.",
        "Use DeepSpeed 0.14.5 or later.",
        releases=">=0.12.4,<=0.14.4",
        runs="DistributedAttention with a micro-batch over 1",
        when=lambda run: run.setting("train_micro_batch_size_per_gpu") != 1,
        feature=Feature.SEQUENCE_EXCHANGE,
        also=(
            Affected(
                ("==0.14.4",),
                "DistributedAttention with the batch first",
                lambda run: True,
                name="batch first",
                feature=Feature.SEQUENCE_EXCHANGE_BATCH_FIRST,
            ),
        ),
    ),
    notice(
        "top-k-capacity",
        "The router fills each expert's capacity by raw logits, so most tokens reach no expert.",
        "Set drop_tokens=False, or use DeepSpeed 0.19.0 or later.",
        releases=">=0.15.0,<=0.18.9",
        runs="DeepSpeed's MoE layers with k over 2",
        when=lambda run: run.moe,
        feature=Feature.TOP_K_GATE,
    ),
)
