"""Defects and defaults that are named, and not repaired: rare, documented, or beyond what a wrapper can safely do.

scripts/matrix.py writes their table in patches/README.md.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from ..compat.config_rules import CPU_ADAM
from ..compat.schedules import DEFAULT_MAX_RATE
from ..run_info import MUON, Family, Feature, Harm, Run, Symptom
from .patch import Affected, Patch

_BY_TENSOR = re.compile("adafactor|lamb|lars|came|novograd|shampoo|soap|galore|adamp|sgdp|stableadamw")


def _notice(
    name: str,
    summary: str,
    workaround: str,
    *affects: Affected,
    symptoms: tuple[Symptom, ...] = (),
    on_cpu: bool = True,
    harm: Harm = Harm.WRONG,
    precondition: str = "",
) -> Patch:
    return Patch(name, summary, affects, precondition, workaround, symptoms=symptoms, on_cpu=on_cpu, harm=harm)


def _on(
    releases: str,
    condition: str,
    when: Callable[[Run], object] = lambda run: True,
    feature: Feature | None = None,
    name: str = "",
) -> Affected:
    return Affected((releases,), condition, lambda run: bool(when(run)), name=name, feature=feature)


def _has_default_peak(run: Run, kind: str) -> bool:
    is_default = run.setting("scheduler.type") == kind and run.setting("scheduler.params.warmup_max_lr") is None
    return is_default and set(run.initial_lrs) != {DEFAULT_MAX_RATE}


def _zero(run: Run, key: str) -> bool:
    return run.setting(f"zero_optimization.{key}") is True


def _has_batches(run: Run) -> bool:
    return run.setting("train_micro_batch_size_per_gpu") != 1


def _offloads_zero3(run: Run) -> bool:
    return run.family is Family.ZERO3 and run.offload


_RATES = (
    _notice(
        "default-max-rate",
        f"The scheduler replaces the optimizer's learning rates with its documented default of {DEFAULT_MAX_RATE}.",
        'Set "warmup_max_lr" in the scheduler\'s params. It takes one rate, or a list with one for each group.',
        _on(">=0.12.3", "WarmupDecayLR without warmup_max_lr", lambda run: _has_default_peak(run, "WarmupDecayLR")),
        _on(
            ">=0.12.3,<=0.17.1",
            "WarmupLR without warmup_max_lr",
            lambda run: _has_default_peak(run, "WarmupLR"),
            name="without decay",
        ),
    ),
    _notice(
        "two-schedulers",
        "The config's scheduler is used, and the one that the script passes is dropped.",
        "Remove the one that you do not mean.",
        _on(
            ">=0.12.3,<=0.14.4",
            "a scheduler in the config and another from the script",
            lambda run: run.setting("scheduler.type"),
            Feature.OWN_SCHEDULER,
        ),
    ),
    _notice(
        "onecycle-stairs",
        "OneCycle ignores its stair counts, so the rate changes at every step.",
        "Remove the stair counts, or use DeepSpeed 0.19.4 or later.",
        _on(
            ">=0.12.3,<=0.19.3",
            "OneCycle with stair counts",
            lambda run: any(
                run.exceeds(f"scheduler.params.cycle_{half}_stair_count", 0) for half in ("first", "second")
            ),
        ),
        harm=Harm.SLIGHT,
    ),
)

_OPTIMIZERS = (
    _notice(
        "flat-shards",
        "Adafactor, LAMB and their like work by tensor or by row, but get one flat shard, so their update is another.",
        "Use an optimizer that works by element, such as AdamW, or train without ZeRO.",
        _on(
            ">=0.12.3",
            "Adafactor, LAMB or the like, under ZeRO or BF16_Optimizer",
            lambda run: run.family in (Family.ZERO12, Family.ZERO3, Family.BF16) and _BY_TENSOR.search(run.optimizer),
        ),
    ),
    _notice(
        "cpu-adam-amsgrad",
        "DeepSpeed's CPU Adam ignores amsgrad.",
        'Use torch\'s AdamW with "zero_force_ds_cpu_optimizer": false, or drop amsgrad.',
        _on(
            ">=0.12.3,<=0.19.7",
            "CPU Adam with amsgrad",
            lambda run: (
                run.optimizer == CPU_ADAM
                and (run.setting("optimizer.params.amsgrad") is True or Feature.AMSGRAD in (run.features or ()))
            ),
        ),
    ),
    _notice(
        "cpu-adam-moments",
        "A resume rounds CPU Adam's fp32 moments to bf16.",
        "Turn bf16_master_weights_and_grads off, or use DeepSpeed 0.20.2 or later.",
        _on(
            ">=0.18.3,<=0.19.9",
            "CPU Adam with bf16 masters and fp32 moments",
            lambda run: (
                run.optimizer == CPU_ADAM
                and run.precision == "bf16"
                and run.setting("bf16.bf16_master_weights_and_grads") is True
                and run.setting("bf16.bf16_optimizer_states") is not True
            ),
        ),
        harm=Harm.SLIGHT,
    ),
    # Repairing either of these would change the groups, and the checkpoints would then not load without the plugin.
    _notice(
        "muon-zero-init",
        "Every matrix goes to Adam, at Muon's learning rate.",
        "Build the model outside zero.Init, use ZeRO-2, or use DeepSpeed 0.19.7 or later.",
        _on(
            ">=0.18.9,<=0.19.6",
            "Muon under zero.Init",
            lambda run: run.optimizer == MUON and run.family is Family.ZERO3,
            Feature.ZERO_INIT,
        ),
    ),
    _notice(
        "muon-groups",
        "The groups' own learning rates and weight decay are dropped.",
        "Build MuonWithAuxAdam in the script with your groups, or use DeepSpeed 0.19.7 or later.",
        _on(
            ">=0.19.2,<=0.19.6",
            "Muon from the config, with parameter groups",
            lambda run: run.optimizer == MUON,
            Feature.GROUP_SETTINGS,
        ),
    ),
)

_PRECISION = (
    _notice(
        "accumulation-dtype",
        "The micro-batches are summed in half precision, although grad_accum_dtype asks for fp32.",
        "Use ZeRO-1 or ZeRO-3, or DeepSpeed 0.19.8 or later.",
        _on(
            ">=0.12.3,<=0.19.7",
            "ZeRO-2 without offload, accumulating with a grad_accum_dtype of fp32",
            lambda run: (
                (run.stage, run.accumulation_precision, run.offload) == (2, "fp32", False)
                and run.precision != "fp32"
                and run.accumulation_steps > 1
            ),
        ),
        harm=Harm.SLIGHT,
    ),
    _notice(
        "communication-dtype",
        "communication_data_type is ignored, so the reduction rounds in half precision.",
        'Set "reduce_scatter": true, or use DeepSpeed 0.12.5 or later.',
        _on(
            ">=0.12.3,<=0.12.4",
            "ZeRO-3 without reduce_scatter, with a communication_data_type of fp32",
            lambda run: (
                (run.family, run.reduce_scatter) == (Family.ZERO3, False)
                and run.precision != "fp32"
                and run.setting("communication_data_type") == "fp32"
            ),
        ),
        harm=Harm.SLIGHT,
    ),
    _notice(
        "autocast-unscaled",
        "The loss is not scaled, so small gradients underflow to 0.",
        "Use bf16, ZeRO, or DeepSpeed 0.18.0 or later.",
        _on(
            ">=0.17.2,<=0.17.6",
            "torch_autocast in fp16 without ZeRO",
            lambda run: run.autocast == "fp16" and run.family is Family.PLAIN,
        ),
    ),
    _notice(
        "fp32-list",
        "A buffer that the model lists to be kept in fp32, such as a router's bias, is rounded.",
        "Use DeepSpeed 0.19.8 or later. Outside zero.Init, enable=fp32-buffers keeps it too.",
        _on(
            ">=0.12.3,<=0.19.7",
            "fp16 or bf16, and a model with a keep-in-fp32 list",
            lambda run: run.precision != "fp32",
            Feature.ROUNDED_BUFFER,
        ),
        harm=Harm.SLIGHT,
    ),
    _notice(
        "fp8-cast",
        "Weights that are stored in fp8 are cast to half precision, which a kernel that reads their bytes cannot use.",
        "Use DeepSpeed 0.19.8 or later.",
        _on(
            ">=0.12.3,<=0.19.7",
            "fp16 or bf16 with fp8 weights",
            lambda run: run.precision != "fp32",
            Feature.FP8_WEIGHTS,
        ),
    ),
    _notice(
        "quantized-scale",
        "Gradients are too large by the number of GPUs in a node.",
        "Turn zero_quantized_gradients off, or use DeepSpeed 0.20.2 or later.",
        _on(
            ">=0.12.3,<=0.19.9",
            "ZeRO-3 with zero_quantized_gradients, on several nodes",
            lambda run: run.family is Family.ZERO3 and _zero(run, "zero_quantized_gradients"),
            Feature.SEVERAL_NODES,
        ),
        on_cpu=False,
    ),
    _notice(
        "quantized-edits",
        "The next step undoes an edit of the weights, which the plugin cannot tell from a quantized gather's error.",
        "Change the weights before initialize(), or turn zero_quantized_weights off.",
        _on(">=0.12.3", "ZeRO-3 with zero_quantized_weights", lambda run: run.quantizes_weights, Feature.WEIGHT_EDIT),
        symptoms=(Symptom.EDIT,),
        on_cpu=False,
    ),
)

_ZERO = (
    _notice(
        "all-reduce-fetch",
        "Uninitialised padding is added to the next parameter's weights when they are gathered.",
        "Turn stage3_use_all_reduce_for_fetch_params off, or use DeepSpeed 0.19.4 or later.",
        _on(
            ">=0.14.3,<=0.19.3",
            "ZeRO-3 with stage3_use_all_reduce_for_fetch_params",
            lambda run: run.family is Family.ZERO3 and _zero(run, "stage3_use_all_reduce_for_fetch_params"),
        ),
    ),
    _notice(
        "autotp-norm",
        "The norm counts some parameters twice, and so does clipping.",
        "Build the model outside zero.Init, use ZeRO-2, or use DeepSpeed 0.19.8 or later.",
        _on(
            ">=0.19.4,<=0.19.7",
            "ZeRO-3 with AutoTP under zero.Init",
            lambda run: run.family is Family.ZERO3 and run.exceeds("tensor_parallel.autotp_size", 1),
            Feature.ZERO_INIT,
        ),
    ),
    _notice(
        "elastic-offsets",
        "A resume puts the optimizer's state back at shifted offsets.",
        "Turn elastic_checkpoint off, or use DeepSpeed 0.13.2 or later.",
        _on(
            ">=0.12.3,<=0.13.1",
            "ZeRO-1/2 with elastic_checkpoint",
            lambda run: run.family is Family.ZERO12 and _zero(run, "elastic_checkpoint"),
        ),
        symptoms=(Symptom.RESUME,),
        precondition="the run resumes",
    ),
    _notice(
        "universal-step",
        "A resume from a universal checkpoint loses Adam's count of steps, or puts it one ahead.",
        "Use DeepSpeed 0.14.1 or later for it.",
        _on(">=0.12.3,<=0.14.0", "load_universal", lambda run: run.setting("checkpoint.load_universal") is True),
        harm=Harm.SLIGHT,
    ),
    _notice(
        "local-gradient-norm",
        "Clipping goes by the norm from before safe_set_local_grad.",
        "Set gradient_clipping to 0 if the script clips by itself, or use DeepSpeed 0.17.0 or later.",
        _on(
            ">=0.15.3,<=0.16.9",
            "ZeRO-3 with offload and clipping, and safe_set_local_grad",
            lambda run: _offloads_zero3(run) and run.clipping,
            Feature.LOCAL_GRADIENT_EDIT,
        ),
        symptoms=(Symptom.NORM,),
    ),
    _notice(
        "early-gradient-edit",
        "A gradient that the script sets before the last backward of a step is overwritten.",
        "Set it after that backward.",
        _on(
            ">=0.15.3",
            "ZeRO-3 with offload and accumulation, and safe_set_full_grad or safe_set_local_grad",
            lambda run: _offloads_zero3(run) and run.accumulation_steps > 1,
            Feature.EARLY_GRADIENT_EDIT,
        ),
    ),
)

_LAYERS = (
    _notice(
        "tiled-loss",
        "TiledFusedLogitsLoss makes the head's gradient in the forward, past the division and the loss scale.",
        "Use bf16 without accumulation, freeze the head, or use an ordinary loss.",
        _on(
            ">=0.17.4",
            "TiledFusedLogitsLoss with accumulation or in fp16",
            lambda run: run.accumulation_steps > 1 or "fp16" in (run.precision, run.autocast),
            Feature.TILED_LOSS,
        ),
        symptoms=(Symptom.ACCUMULATION_COUNT, Symptom.LOSS_SCALE),
    ),
    _notice(
        "tiled-batch",
        "The tiles' gradients land on the wrong tokens.",
        "Use a micro-batch of 1, or DeepSpeed 0.17.3 or later.",
        _on(">=0.17.0,<=0.17.2", "tiled layers with a micro-batch over 1", _has_batches, Feature.TILED_COMPUTE),
    ),
    _notice(
        "tiled-zero2",
        "Unfinished gradients of tiled layers take room in the bucket, and shift the others.",
        "Use ZeRO-3, or DeepSpeed 0.18.6 or later.",
        _on(">=0.17.0,<=0.18.5", "tiled layers under ZeRO-2", lambda run: run.stage == 2, Feature.TILED_COMPUTE),
        symptoms=(Symptom.OTHER,),
    ),
    _notice(
        "sequence-exchange",
        "DistributedAttention mixes up samples, tokens or heads.",
        "Use DeepSpeed 0.14.5 or later.",
        _on(
            ">=0.12.4,<=0.14.4",
            "DistributedAttention with a micro-batch over 1",
            _has_batches,
            Feature.SEQUENCE_EXCHANGE,
        ),
        _on(
            "==0.14.4",
            "DistributedAttention with the batch first",
            feature=Feature.SEQUENCE_EXCHANGE_BATCH_FIRST,
            name="batch first",
        ),
    ),
    _notice(
        "top-k-capacity",
        "An expert's capacity is ranked by logits, so most tokens reach no expert.",
        "Set drop_tokens=False, or use DeepSpeed 0.19.0 or later.",
        _on(">=0.15.0,<=0.18.9", "DeepSpeed's MoE layers with k over 2", lambda run: run.moe, Feature.TOP_K_GATE),
    ),
)

NOTICES = (*_RATES, *_OPTIMIZERS, *_PRECISION, *_ZERO, *_LAYERS)
