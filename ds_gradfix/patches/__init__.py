"""Every patch, in the order in which they wrap: on a shared seam, an earlier one stands outside a later one.

Where the order matters, a patch says so in `outside`, and a test holds this list to that.
"""

from importlib import import_module

from .notices import NOTICES
from .patch import Affected, Patch

__all__ = ["NOTICES", "PATCHES", "PATCH_NAMES", "WITH_PAGES", "Affected", "Patch"]

# Each has a module, a page and a module of scenarios of its name.
WITH_PAGES = (
    "post-clip-norm",
    "weight-edits",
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
    "large-partition",
    "muon-clipping",
    "muon-scale",
    "muon-reduction",
    "muon-momentum",
    "muon-skipped",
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
    "head-norms",
    # Rates.
    "warmup-start",
    "warmup-groups",
    "partial-offload",
    # Building and loading.
    "sequence-parallel-groups",
    "init-step",
    "fp32-buffers",
    "reload-states",
    "resume-clip-limit",
    "hpz-stale-copy",
    "resume-masters",
    "zero3-weights-load",
    "universal-resume",
    # Reported only.
    "sequence-parallel-scale",
)
PATCHES: tuple[Patch, ...] = (
    *(import_module(f"{__name__}.{name.replace('-', '_')}").PATCH for name in WITH_PAGES),
    *NOTICES,
)
PATCH_NAMES = tuple(patch.name for patch in PATCHES)
