"""Defects of half precision, autocast and quantization."""

from ...run_info import Family, Feature, Harm, Symptom, lookup
from ..patch import ConfigSwitch
from .rows import stop, switch

ROWS = (
    # Without its contiguous bucket, ZeRO-3 takes the reduction that heeds the dtype.
    switch(
        "communication-dtype",
        "communication_data_type is ignored, so the reduction rounds in half precision.",
        ConfigSwitch(
            "zero_optimization.contiguous_gradients",
            only_with={
                "zero_optimization.stage": (3,),
                "zero_optimization.reduce_scatter": (False,),
                "communication_data_type": ("fp32",),
            },
            only_if=lambda config: any(lookup(config, f"{each}.enabled") for each in ("fp16", "bf16", "bfloat16")),
            on_by_default=True,
        ),
        releases=">=0.12.3,<=0.12.4",
        runs="ZeRO-3 in half precision without reduce_scatter, with a communication_data_type of fp32",
        harm=Harm.SLIGHT,
    ),
    stop(
        "autocast-unscaled",
        "The loss is not scaled, so small gradients underflow to 0.",
        "Use bf16, ZeRO, or DeepSpeed 0.18.0 or later.",
        releases=">=0.17.2,<=0.17.6",
        runs="torch_autocast in fp16 without ZeRO",
        when=lambda run: run.autocast == "fp16" and run.family is Family.PLAIN,
    ),
    # A switch cannot see the nodes, so it would also take the compression from jobs that are right.
    stop(
        "quantized-scale",
        "Gradients are too large by the number of GPUs in a node.",
        "Turn zero_quantized_gradients off, or use DeepSpeed 0.20.2 or later.",
        releases=">=0.12.3,<=0.19.9",
        runs="ZeRO-3 with zero_quantized_gradients, on several nodes",
        when=lambda run: run.family is Family.ZERO3 and run.is_on("zero_optimization.zero_quantized_gradients"),
        feature=Feature.SEVERAL_NODES,
        on_cpu=False,
    ),
    # There is no repair, because an edited element cannot be told from one with the error of a quantized gather.
    stop(
        "quantized-edits",
        "With quantized weights, the next step undoes an edit of the weights.",
        "Change the weights before initialize(), or turn zero_quantized_weights off.",
        releases=">=0.12.3",
        runs="ZeRO-3 with zero_quantized_weights",
        when=lambda run: run.quantizes_weights,
        feature=Feature.WEIGHT_EDIT,
        symptoms=(Symptom.EDIT,),
        on_cpu=False,
    ),
)
