"""Defects of particular optimizers."""

import re

from ...compat.config_rules import CPU_ADAM
from ...run_info import MUON, ZERO_FAMILIES, Family, Feature, Harm
from .rows import stop

_NOT_ELEMENTWISE = re.compile(
    "adafactor|novograd|shampoo|galore|stableadamw|other muon|(lamb|lars|came|soap|adamp|sgdp)(?![a-z])"
)

ROWS = (
    stop(
        "flat-shards",
        "Adafactor, LAMB and their like work per tensor or per row, but get one flat shard, so their update is wrong.",
        "Use an elementwise optimizer, such as AdamW, or train without ZeRO.",
        releases=">=0.12.3",
        runs="Adafactor, LAMB or the like, under ZeRO or BF16_Optimizer",
        when=lambda run: run.family in (*ZERO_FAMILIES, Family.BF16) and bool(_NOT_ELEMENTWISE.search(run.optimizer)),
    ),
    stop(
        "cpu-adam-amsgrad",
        "DeepSpeed's CPU Adam ignores amsgrad.",
        'Use torch\'s AdamW with "zero_force_ds_cpu_optimizer": false, or drop amsgrad.',
        releases=">=0.12.3,<=0.19.7",
        runs="CPU Adam with amsgrad",
        when=lambda run: (
            run.optimizer == CPU_ADAM
            and (run.is_on("optimizer.params.amsgrad") or Feature.AMSGRAD in (run.features or ()))
        ),
    ),
    stop(
        "cpu-adam-moments",
        "A resume rounds CPU Adam's fp32 optimizer state to bf16.",
        "Turn bf16_master_weights_and_grads off, or use DeepSpeed 0.20.2 or later.",
        releases=">=0.18.3,<=0.19.9",
        runs="CPU Adam with bf16 master weights and fp32 optimizer state",
        when=lambda run: (
            (run.optimizer, run.precision) == (CPU_ADAM, "bf16")
            and run.is_on("bf16.bf16_master_weights_and_grads")
            and not run.is_on("bf16.bf16_optimizer_states")
        ),
        feature=Feature.RESUME,
        harm=Harm.SLIGHT,
    ),
    stop(
        "cpu-adam-strides",
        "DeepSpeed's CPU Adam updates a copy of a weight that is not contiguous, so that weight never moves.",
        "Make the weights contiguous, use ZeRO or torch's AdamW, or use DeepSpeed 0.20.2 or later.",
        releases=">=0.12.3,<=0.19.9",
        runs="CPU Adam in fp32 without ZeRO",
        when=lambda run: run.optimizer == CPU_ADAM and run.family is Family.PLAIN,
        feature=Feature.STRIDED_WEIGHT,
        on_cpu=False,
    ),
    # Repairing the next two would change the groups, and the checkpoints would then not load without the plugin.
    stop(
        "muon-zero-init",
        "Every matrix is trained by Adam instead of Muon, at Muon's learning rate.",
        "Build the model outside zero.Init, use ZeRO-2, or use DeepSpeed 0.19.7 or later.",
        releases=">=0.18.9,<=0.19.6",
        runs="Muon under zero.Init",
        when=lambda run: run.optimizer == MUON and run.family is Family.ZERO3,
        feature=Feature.ZERO_INIT,
    ),
    stop(
        "muon-groups",
        "Muon drops the parameter groups' own learning rates and weight decay.",
        "Build MuonWithAuxAdam in the script with your groups, or use DeepSpeed 0.19.7 or later.",
        releases=">=0.19.2,<=0.19.6",
        runs="Muon from the config, with parameter groups",
        when=lambda run: run.optimizer == MUON,
        feature=Feature.GROUP_SETTINGS,
    ),
)
