"""Defects in ZeRO's options, checkpoints and gradient setters."""

from ...run_info import Family, Feature, Harm, Symptom
from .rows import notice

ROWS = (
    notice(
        "all-reduce-fetch",
        "Uninitialised padding is added to the next parameter's weights when they are gathered.",
        "Turn stage3_use_all_reduce_for_fetch_params off, or use DeepSpeed 0.19.4 or later.",
        releases=">=0.14.3,<=0.19.3",
        runs="ZeRO-3 with stage3_use_all_reduce_for_fetch_params",
        when=lambda run: (
            run.family is Family.ZERO3 and run.is_on("zero_optimization.stage3_use_all_reduce_for_fetch_params")
        ),
        symptoms=(Symptom.GATHER,),
    ),
    notice(
        "autotp-norm",
        "The gradient norm counts some parameters twice, and so does clipping.",
        "Build the model outside zero.Init, use ZeRO-2, or use DeepSpeed 0.19.8 or later.",
        releases=">=0.19.4,<=0.19.7",
        runs="ZeRO-3 with AutoTP under zero.Init",
        when=lambda run: run.family is Family.ZERO3 and run.exceeds("tensor_parallel.autotp_size", 1),
        feature=Feature.ZERO_INIT,
    ),
    notice(
        "elastic-offsets",
        "A resume puts the optimizer state back at shifted offsets.",
        "Turn elastic_checkpoint off, or use DeepSpeed 0.13.2 or later.",
        releases=">=0.12.3,<=0.13.1",
        runs="ZeRO-1/2 with elastic_checkpoint",
        when=lambda run: run.family is Family.ZERO12 and run.is_on("zero_optimization.elastic_checkpoint"),
        symptoms=(Symptom.RESUME,),
        precondition="the run resumes",
    ),
    notice(
        "universal-step",
        "A resume from a universal checkpoint loses Adam's step count, or puts it one ahead.",
        "Use DeepSpeed 0.14.1 or later to load it.",
        releases=">=0.12.3,<=0.14.0",
        runs="load_universal",
        when=lambda run: run.is_on("checkpoint.load_universal"),
        harm=Harm.SLIGHT,
    ),
    notice(
        "local-gradient-norm",
        "Clipping uses the gradient norm from before safe_set_local_grad.",
        "Set gradient_clipping to 0 if the script clips by itself, or use DeepSpeed 0.17.0 or later.",
        releases=">=0.15.3,<=0.16.9",
        runs="ZeRO-3 with offload and clipping, and safe_set_local_grad",
        when=lambda run: run.family is Family.ZERO3 and run.offload and run.clipping,
        feature=Feature.LOCAL_GRADIENT_EDIT,
        symptoms=(Symptom.NORM,),
    ),
    notice(
        "early-gradient-edit",
        "A gradient that the script sets before the last backward of a step is overwritten.",
        "Set it after that backward.",
        releases=">=0.15.3",
        runs="ZeRO-3 with offload and accumulation, and safe_set_full_grad or safe_set_local_grad",
        when=lambda run: run.family is Family.ZERO3 and run.offload and run.accumulation_steps > 1,
        feature=Feature.EARLY_GRADIENT_EDIT,
    ),
)
