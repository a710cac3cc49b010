"""Every patch, in the order in which they wrap: on a shared seam, an earlier one stands outside a later one.

Where the order matters, a patch says so in `outside`, and a test holds this list to that.
"""

from importlib import import_module

from .patch import Affected, Patch

__all__ = ["PATCHES", "PATCH_NAMES", "Affected", "Patch"]

PATCH_NAMES = (
    "post-clip-norm",
    # Streams.
    "overlap-comm",
    "zero3-streams",
    # The gradients that a step has, and the weights that it moves.
    "onebit-variance",
    "routed-experts",
    "zero1-leftovers",
    "zero2-accumulation",
    "offload-accumulation",
    "stale-gradients",
    "bf16-norm-ranks",
    "frozen-params",
    # Skipping, and the loss scale.
    "autocast-clip",
    "nonfinite-skip",
    "scale-growth",
    "fp16-early-return",
    "bf16-stage0",
    # The norm itself.
    "moe-norm",
    "model-parallel-norm",
    "fp32-clip",
    "sparse-gradients",
    # Between a framework and DeepSpeed.
    "missing-accumulation",
    "short-window",
    "double-division",
    "resume-schedule",
    # Backward and reduction.
    "gas-scaling",
    "fp16-loss-scale",
    "bf16-clearing",
    "unreduced-gradients",
    "moe-gate",
    "moe-accumulation",
    "moe-scale",
    "moe-bucket-scale",
    "moe-reduction",
    "zero3-predivide",
    # Building and loading.
    "sequence-parallel-groups",
    "init-step",
    "resume-clip-limit",
    # Reported only.
    "muon-scale",
    "muon-reduction",
    "sequence-parallel-scale",
)
PATCHES: tuple[Patch, ...] = tuple(import_module(f"{__name__}.{name.replace('-', '_')}").PATCH for name in PATCH_NAMES)
