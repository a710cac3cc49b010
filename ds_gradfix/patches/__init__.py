"""Every patch, in the order in which they wrap: on a shared seam, an earlier one stands outside a later one."""

from importlib import import_module

from .patch import Patch

__all__ = ["PATCHES", "PATCH_NAMES", "Patch"]

PATCH_NAMES = (
    "post-clip-norm",
    # The streams are ordered behind whatever the other patches write.
    "overlap-comm",
    "zero3-streams",
    "onebit-variance",  # outside frozen-params, which would take its floor off a frozen parameter again
    # These settle which gradients a step has, before the norm is taken.
    "zero1-leftovers",
    "zero2-accumulation",
    "offload-accumulation",
    "stale-gradients",
    "bf16-norm-ranks",
    "frozen-params",
    # The verdict on the step, and the loss scale around it.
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
