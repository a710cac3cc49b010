"""Outside fp16, DeepSpeed applies a NaN gradient, and its norm hides that by turning NaN into -1 and squaring it.

This patch turns the step's rules on. They use the norm that the step computes anyway, which all ranks share.
"""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Load, Scan
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.optimizers.bf16 import Bf16Adapter
from ..compat.optimizers.zero import ZeroAdapter
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Harm, Role, Symptom
from ..utils.buffers import BufferCopies
from ..utils.lazy import torch
from .patch import EVERY_RELEASE, Affected, Patch

# BF16_Optimizer asserts that the norm is above 0. This passes, and clips nothing.
_NEARLY_ZERO = 1e-30


def copy_buffers(built: Call, adapter: OptimizerAdapter) -> object:
    built.memory(BufferCopies).take(adapter.engine.model)
    return built.proceed()


def copy_loaded_buffers(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    if load.found_checkpoint(result):
        load.memory(BufferCopies).renew()
    return result


def copy_before_first_forward(forward: Call, adapter: OptimizerAdapter) -> object:
    """What the script has written to the buffers since the last step must survive a skip of this one."""
    buffers = forward.memory(BufferCopies)
    # Under torch.func, the buffers are stand-ins with no memory of their own.
    if not buffers.has_seen_forward and torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active():
        buffers.has_seen_forward = True
        buffers.renew()
    return forward.proceed()


def restore_buffers_if_skipped(step: Call, adapter: OptimizerAdapter) -> object:
    """The forward has already updated statistics such as a batch norm's. Finite ones stay, as they do on stock."""
    result, buffers = step.proceed(), step.memory(BufferCopies)
    if adapter.step.skipped:
        step.acted(buffers.put_back(only_if_spoiled=adapter.step.norm_is_bad) or not adapter.stock_skips_too)
    if not buffers.has_seen_forward:  # The script calls the model directly, and not the engine.
        buffers.renew()
    buffers.has_seen_forward = False
    return result


def scan_only_if_needed(scan: Scan, adapter: ZeroAdapter) -> object:
    can_use_norm = adapter.norm_sees_every_gradient and not adapter.norm_is_costly
    if adapter.step.under_way and can_use_norm and not (scan.is_wrapped or adapter.has_own_scan):
        adapter.pass_overflow_flag_to_norm()
        return False
    # With False, stage 1 of some releases keeps each rank's answer to itself, and the job hangs.
    scan.across_ranks = True
    return scan.proceed()


def release_bad_gradient(step: Call, adapter: Zero12Adapter) -> object:
    """A skip starts a new table of gradients, while every parameter keeps the old one, and the gradient in it."""
    table = adapter.finished_sums
    result = step.proceed()
    adapter.keep_table_of_sums(table)
    return result


def mark_bad_norm_with_a_float(measure: Call, adapter: ZeroAdapter) -> object:
    """Some releases mark it with the integer -1, which their own next line cannot take."""
    norm = measure.proceed()
    return float(norm) if isinstance(norm, int) else norm


def let_zero_norm_pass(measure: Call, adapter: Bf16Adapter) -> object:
    norm = measure.proceed()
    return _NEARLY_ZERO if adapter.step.scaled_norm == 0 else norm


PATCH = Patch(
    name="nonfinite-skip",
    summary="A NaN or inf gradient on one rank is applied, and ends up in every weight.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "every run",
            lambda run: True,
            [
                points.BUILT.on(copy_buffers),
                points.LOAD_CHECKPOINT.on(copy_loaded_buffers),
                points.FORWARD.on(copy_before_first_forward),
                points.MODEL_STEP.on(restore_buffers_if_skipped),
                points.OPTIMIZER_STEP.on(release_bad_gradient, only=Zero12Adapter),
                points.OVERFLOW_SCAN.on(scan_only_if_needed),
                points.ZERO_GROUP_NORM.on(mark_bad_norm_with_a_float),
                points.BF16_DENSE_NORM.on(let_zero_norm_pass),
                points.BF16_MOE_NORM.on(let_zero_norm_pass),
            ],
        ),
    ),
    precondition="a gradient is not finite",
    provides=(Role.SKIP,),
    symptoms=(Symptom.NONFINITE,),
    harm=Harm.RUIN,
)
