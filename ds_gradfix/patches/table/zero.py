"""Defects in ZeRO's options, checkpoints and gradient setters."""

from typing import Any

from ...compat import gathering
from ...compat.checkpoints import save_load
from ...compat.hooks import points
from ...compat.hooks.calls import Load, Save
from ...compat.optimizers.adapter import OptimizerAdapter
from ...run_info import ZERO_FAMILIES, Family, Feature, Harm, Symptom, lookup
from ...utils.lazy import torch
from ..patch import ConfigSwitch
from .rows import repair, stop, switch

_HPZ = "zero_optimization.zero_hpz_partition_size"


def _count_applied_steps(load: Load, adapter: OptimizerAdapter) -> object:
    result, engine = load.proceed(), adapter.engine
    if load.found_checkpoint(result) and load.with_optimizer and not load.module_only:
        count = engine.steps_applied
        for state in (each for each in adapter.inner.state.values() if "step" in each):
            loaded: Any = state["step"]
            load.acted(int(loaded) != count)
            state["step"] = torch.full_like(loaded, count) if torch.is_tensor(loaded) else count
    return result


def _mend_export_script(save: Save, adapter: OptimizerAdapter) -> object:
    with save_load.mending_export_script(adapter.engine):
        save.acted()
        return save.proceed()


ROWS = (
    switch(
        "all-reduce-fetch",
        "Uninitialised padding is added to the next parameter's weights when they are gathered. Some releases crash.",
        ConfigSwitch("zero_optimization.stage3_use_all_reduce_for_fetch_params", {"zero_optimization.stage": (3,)}),
        releases=">=0.14.3,<=0.19.3",
        runs="ZeRO-3 with stage3_use_all_reduce_for_fetch_params",
        symptoms=(Symptom.GATHER,),
    ),
    # Ending hpZ on a built model would spoil other models of the same zero.Init, such as a reference model.
    switch(
        "hpz-old-weights",
        "No step renews hpZ's copy of the weights, so backwards and evaluations compute with the initial ones.",
        ConfigSwitch(
            _HPZ,
            only_with={"zero_optimization.stage": (3,)},
            off=1,
            only_if=lambda config: str(lookup(config, _HPZ) or 1) != "1",
        ),
        releases=">=0.12.3,<=0.13.1",
        runs="ZeRO-3 with zero_hpz_partition_size",
        is_built_in=lambda adapter: any(map(gathering.uses_hpz, adapter.parameters())),
        symptoms=(Symptom.GATHER,),
    ),
    stop(
        "autotp-norm",
        "The gradient norm counts some parameters twice, and so does clipping.",
        "Build the model outside zero.Init, use ZeRO-2, or use DeepSpeed 0.19.8 or later.",
        releases=">=0.19.4,<=0.19.7",
        runs="ZeRO-3 with AutoTP and clipping, under zero.Init",
        when=lambda run: run.family is Family.ZERO3 and run.clipping and run.exceeds("tensor_parallel.autotp_size", 1),
        feature=Feature.ZERO_INIT,
    ),
    stop(
        "elastic-offsets",
        "A resume puts the optimizer state back at shifted offsets.",
        "Load with load_optimizer_states=False, or use DeepSpeed 0.13.2 or later.",
        releases=">=0.12.3,<=0.13.1",
        runs="ZeRO-1/2 with elastic_checkpoint",
        when=lambda run: run.family is Family.ZERO12 and run.is_on("zero_optimization.elastic_checkpoint"),
        feature=Feature.RESUME,
        symptoms=(Symptom.RESUME,),
    ),
    repair(
        "universal-step",
        "A resume from a universal checkpoint loses Adam's step count, or puts it one ahead.",
        points.LOAD_CHECKPOINT.on(_count_applied_steps),
        releases=">=0.12.3,<=0.14.0",
        runs="load_universal",
        when=lambda run: run.is_on("checkpoint.load_universal"),
        harm=Harm.SLIGHT,
        harmless=False,  # A later release restores a count that the script has restarted.
    ),
    stop(
        "unmanaged-edit",
        "The step overwrites a gradient that the script has set.",
        "Turn managed_gradient_accumulation on, or use ZeRO-3.",
        releases=">=0.19.5",
        runs="ZeRO-2 with offload and managed_gradient_accumulation off, and safe_set_full_grad",
        when=lambda run: run.stage == 2 and run.offload and run.setting("managed_gradient_accumulation") is False,
        feature=Feature.UNMANAGED_EDIT,
    ),
    repair(
        "export-script",
        "The zero_to_fp32.py that is saved with each checkpoint writes uninitialised memory into a sharded export.",
        points.SAVE_CHECKPOINT.on(_mend_export_script),
        releases="==0.16.0",
        runs="ZeRO",
        when=lambda run: run.family in (*ZERO_FAMILIES, Family.BF16),
        precondition="that script exports a checkpoint",
        harm=Harm.RUIN,
    ),
)
