"""Defects of half precision, autocast and quantization."""

from ...run_info import Family, Feature, Harm, Symptom
from .rows import notice

ROWS = (
    notice(
        "accumulation-dtype",
        "The micro-batches are summed in half precision, although grad_accum_dtype asks for fp32.",
        "Use ZeRO-1 or ZeRO-3, or DeepSpeed 0.19.8 or later.",
        releases=">=0.12.3,<=0.19.7",
        runs="ZeRO-2 without offload, accumulating with a grad_accum_dtype of fp32",
        when=lambda run: (
            (run.stage, run.accumulation_precision, run.offload) == (2, "fp32", False)
            and run.precision != "fp32"
            and run.accumulation_steps > 1
        ),
        harm=Harm.SLIGHT,
    ),
    notice(
        "communication-dtype",
        "communication_data_type is ignored, so the reduction rounds in half precision.",
        'Set "reduce_scatter": true, or use DeepSpeed 0.12.5 or later.',
        releases=">=0.12.3,<=0.12.4",
        runs="ZeRO-3 without reduce_scatter, with a communication_data_type of fp32",
        when=lambda run: (
            (run.family, run.reduce_scatter) == (Family.ZERO3, False)
            and run.precision != "fp32"
            and run.setting("communication_data_type") == "fp32"
        ),
        harm=Harm.SLIGHT,
    ),
    notice(
        "autocast-unscaled",
        "The loss is not scaled, so small gradients underflow to 0.",
        "Use bf16, ZeRO, or DeepSpeed 0.18.0 or later.",
        releases=">=0.17.2,<=0.17.6",
        runs="torch_autocast in fp16 without ZeRO",
        when=lambda run: run.autocast == "fp16" and run.family is Family.PLAIN,
    ),
    notice(
        "fp32-list",
        "A buffer that the model lists to be kept in fp32, such as a router's bias, is rounded.",
        "Use DeepSpeed 0.19.8 or later. Outside zero.Init, enable=fp32-buffers keeps it too.",
        releases=">=0.12.3,<=0.19.7",
        runs="fp16 or bf16, and a model with a keep-in-fp32 list",
        when=lambda run: run.precision != "fp32",
        feature=Feature.ROUNDED_BUFFER,
        harm=Harm.SLIGHT,
    ),
    notice(
        "fp8-cast",
        "Weights that are stored in fp8 are cast to half precision, which breaks kernels that read them as fp8.",
        "Use DeepSpeed 0.19.8 or later.",
        releases=">=0.12.3,<=0.19.7",
        runs="fp16 or bf16 with fp8 weights",
        when=lambda run: run.precision != "fp32",
        feature=Feature.FP8_WEIGHTS,
    ),
    notice(
        "quantized-scale",
        "Gradients are too large by the number of GPUs in a node.",
        "Turn zero_quantized_gradients off, or use DeepSpeed 0.20.2 or later.",
        releases=">=0.12.3,<=0.19.9",
        runs="ZeRO-3 with zero_quantized_gradients, on several nodes",
        when=lambda run: run.family is Family.ZERO3 and run.is_on("zero_optimization.zero_quantized_gradients"),
        feature=Feature.SEVERAL_NODES,
        on_cpu=False,
    ),
    # There is no repair, because an edit cannot be told from the error of a quantized gather.
    notice(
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
