"""Crashes that the plugin leaves as they are. It adds the cause to DeepSpeed's exception, and `check` predicts them.

They change no run, so they are no part of the plan, and `disable` does not know their names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...run_info import Family, Harm, Run
from ..patch import Patch
from .rows import notice


class Crash(NamedTuple):
    patch: Patch
    raised_in: tuple[str, ...]  # These are functions of DeepSpeed's. A row without any can only be predicted.
    error: str  # This pattern is searched in "Type: message".


def crash(
    name: str,
    cause: str,
    workaround: str,
    *,
    releases: str = ">=0.12.3",
    runs: str,
    when: Callable[[Run], bool],
    precondition: str = "",
    raised_in: str = "",
    error: str = "",
) -> Crash:
    patch = notice(
        name, cause, workaround, releases=releases, runs=runs, when=when, precondition=precondition, harm=Harm.CRASH
    )
    return Crash(patch, tuple(raised_in.split()), error)


_DROP_EMPTY = "Remove each parameter of shape [0] from the model, or make it a buffer."
_HAS_EMPTY = "the model has a parameter without elements"
_CONVERT = "Resume on the ranks that saved it, or convert it with ds_to_universal or zero_to_fp32.py."

CRASHES = (
    crash(
        "empty-gather",
        "ZeRO-3 cannot gather a parameter without elements.",
        _DROP_EMPTY,
        runs="ZeRO-3",
        when=lambda run: run.stage == 3,
        precondition=_HAS_EMPTY,
        raised_in="wait",
        error="expected a non-empty list of Tensors",
    ),
    crash(
        "empty-partition",
        "DeepSpeed cannot place a parameter without elements in a partition.",
        f"{_DROP_EMPTY} Or use DeepSpeed 0.19.6 or later.",
        releases=">=0.12.3,<=0.19.5",
        runs="ZeRO-1/2 or BF16_Optimizer",
        when=lambda run: run.family in (Family.ZERO12, Family.BF16),
        precondition=_HAS_EMPTY,
        raised_in="get_hp_fragment_mapping",
        error=r"^AssertionError: fragment start (\d+) should be < fragment_end \1$",
    ),
    crash(
        "compiled-first",
        "ZeRO-3 cannot hook a module that torch.compile has already wrapped.",
        "Pass the model as it is, and call engine.compile(), which DeepSpeed has from 0.14.4.",
        runs="ZeRO-3",
        when=lambda run: run.stage == 3,
        precondition="the script wraps a module in torch.compile before initialize(), on torch 2.5 or later",
        raised_in="forward _forward_prologue",
        error="'dict' object has no attribute '_in_forward'",
    ),
    crash(
        "second-engine",
        "An engine without ZeRO, or without an optimizer, refuses to take part in another engine's backward.",
        "Call a frozen model as engine.module(...), and give one that trains ZeRO-1 or higher.",
        releases=">=0.18.3",
        runs="every run",
        when=lambda run: True,
        precondition="the loss passes through such an engine",
        raised_in="_backward_prologue",
        error=r"^RuntimeError: Direct calls to tensor\.backward",
    ),
    crash(
        "autocast-gather",
        "ZeRO-3 cannot gather weights together if torch_autocast lowers only some of them.",
        "Use DeepSpeed 0.17.5 or later, or turn torch_autocast off.",
        releases=">=0.17.2,<=0.17.4",
        runs="ZeRO-3 with torch_autocast",
        when=lambda run: run.stage == 3 and run.autocast is not None,
        precondition="the model has weights outside its linear and convolutional layers",
        raised_in="wait",
        error="^AssertionError: expected param .* to be inflight$",
    ),
    crash(
        "immediate-update",
        "BF16_Optimizer clears a gradient with a method that does not exist.",
        "Turn bf16.immediate_grad_update off, or use DeepSpeed 0.14.2 or later.",
        releases="==0.14.1",
        runs="BF16_Optimizer with immediate_grad_update",
        when=lambda run: run.family is Family.BF16 and run.is_on("bf16.immediate_grad_update"),
        raised_in="_update_hp_grad",
        error="^AttributeError: .*'_zero'",
    ),
    crash(
        "moe-bf16",
        "BF16_Optimizer cannot reduce the gradients of MoE layers.",
        "Use ZeRO-2, or DeepSpeed 0.14.1 or later.",
        releases=">=0.13.3,<=0.14.0",
        runs="MoE with BF16_Optimizer",
        when=lambda run: run.family is Family.BF16 and run.moe,
        raised_in="buffered_allreduce_fallback",
        error="^AssertionError: attempting to reduce grads in unsupported way",
    ),
    crash(
        "partial-offload-cuda",
        "Partial offload works only on CUDA.",
        "Set offload_optimizer.ratio to 1, or use DeepSpeed 0.13.3 or later.",
        releases=">=0.12.3,<=0.13.1",
        runs="ZeRO-3 with an offload ratio below 1",
        when=lambda run: (
            run.stage == 3 and run.offload and run.setting("zero_optimization.offload_optimizer.ratio", 1) != 1
        ),
        precondition="the ranks have no CUDA device",
        raised_in="__init__",
        error="not compiled with CUDA|no NVIDIA driver|No CUDA GPUs",
    ),
    crash(
        "moe-resume",
        "A load looks for an MoE model's optimizer state in the wrong file.",
        "Use DeepSpeed 0.19.3 or later, or load with load_optimizer_states=False.",
        releases=">=0.12.3,<=0.19.2",
        runs="MoE in fp32 without ZeRO",
        when=lambda run: run.family is Family.PLAIN and run.moe,
        precondition="the run resumes",
        raised_in="_load_checkpoint",
        error="^KeyError: 'optimizer'$",
    ),
    crash(
        "module-only-fp32",
        "load_module_only refreshes master weights, which this run does not have.",
        "Load with load_optimizer_states=False and load_lr_scheduler_states=False instead.",
        releases=">=0.12.3,<=0.16.4",
        runs="fp32 without ZeRO",
        when=lambda run: run.family is Family.PLAIN,
        precondition="the run loads with load_module_only=True",
        raised_in="_load_checkpoint",
        error="^AttributeError: .*'refresh_fp32_params'",
    ),
    crash(
        "missing-shard",
        "ZeRO-3 needs a file for each rank, and finds none for this one: fewer ranks saved, or this host lacks it.",
        f"Check the path and the tag. {_CONVERT}",
        runs="ZeRO-3",
        when=lambda run: run.stage == 3,
        precondition="the run loads such a checkpoint",
        raised_in="check_ckpt_list",
        error="^AssertionError: $",
    ),
    crash(
        "other-world-size",
        "A ZeRO checkpoint fits only the number of ranks that saved it.",
        _CONVERT,
        runs="ZeRO",
        when=lambda run: run.stage > 0,
        precondition="the run resumes on another number of ranks",
        raised_in="_load_zero_checkpoint _load_legacy_checkpoint",
        error="^ZeRORuntimeException: The checkpoint being loaded .* world size",
    ),
    crash(
        "universal-state",
        "A universal load writes into optimizer state that does not exist yet.",
        "Use DeepSpeed 0.14.1 or later to load it.",
        releases=">=0.13.2,<=0.14.0",
        runs="ZeRO-1/2 with load_universal",
        when=lambda run: run.family is Family.ZERO12 and run.is_on("checkpoint.load_universal"),
        precondition="the run loads a checkpoint",
        raised_in="get_optim_state_keys",
        error="^AttributeError: 'NoneType'",
    ),
    # The converter is a program of its own, in which the plugin wraps nothing.
    crash(
        "convert-groups",
        'ds_to_universal reads only the first parameter group, and raises "exceeds dimension size".',
        "Convert the checkpoint with DeepSpeed 0.18.0 or later.",
        releases=">=0.14.5,<=0.17.6",
        runs="ZeRO-3",
        when=lambda run: run.stage == 3,
        precondition="a checkpoint with several parameter groups, such as Trainer's, is converted",
    ),
    crash(
        "convert-bf16",
        "The checkpoint has no *_optim_states.pt files, which ds_to_universal needs.",
        "Train with ZeRO-2 instead.",
        releases="==0.17.6",
        runs="BF16_Optimizer under ZeRO-1",
        when=lambda run: run.family is Family.BF16 and run.stage == 1,
        precondition="a checkpoint is converted",
    ),
)
