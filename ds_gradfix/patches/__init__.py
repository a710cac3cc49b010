"""The catalogue of patches. On a shared hook point, an earlier patch's hooks run around a later one's.

Where the order matters, a patch says so in `wraps`, and a test checks this list against that.
Modules whose names begin with an underscore are helpers, not patches.
"""

from collections.abc import Container
from importlib import import_module

from ..run_info import Harm
from .patch import Affected, Patch
from .table import TABLE
from .table.crashes import CRASHES

__all__ = [
    "CRASHES",
    "NOTICES_AND_STOPS",
    "PATCHES",
    "PATCH_NAMES",
    "WITH_PAGES",
    "Affected",
    "Patch",
    "remark_on_crashes",
]

# Each name is that of a module here, and of a page in the repository's patches/.
WITH_PAGES = (
    "post-clip-norm",
    "weight-edits",
    # The script's training loop.
    "script-clipping",
    "early-update",
    "accelerate-count",
    "zero-grad",
    # Ranks on different paths.
    "zero3-paths",
    "moe-capacity",
    "routed-experts",
    # Streams.
    "overlap-comm",
    "zero3-streams",
    # The gradients that a step has, and the weights that it moves.
    "onebit-variance",
    "zero2-accumulation",
    "accumulation-dtype",
    "offload-accumulation",
    "local-gradient-norm",
    "bf16-set-gradient",
    "early-gradient-edit",
    "stale-gradients",
    "bf16-norm-ranks",
    "large-partition",
    "muon-clipping",
    "muon-scale",
    "muon-reduction",
    "muon-momentum",
    "muon-skipped",
    "unused-params",
    "frozen-params",
    # Skipping, and the loss scale.
    "autocast-clip",
    "nonfinite-skip",
    "scale-growth",
    "fp16-early-return",
    "bf16-stage0",
    # The gradient norm.
    "moe-norm",
    "model-parallel-norm",
    "fp32-clip",
    "sparse-gradients",
    # Between a framework and DeepSpeed.
    "trainer-prepare",
    "missing-accumulation",
    "short-window",
    "double-division",
    "lightning-division",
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
    "moe-owner",
    "moe-reduction",
    "zero3-predivide",
    "bucket-dtype",
    "plain-pipeline",
    "head-norms",
    # DeepSpeed's own layers.
    "tiled-loss",
    "tiled-batch",
    "tiled-mean",
    "tiled-labels",
    "top-k-capacity",
    "sequence-exchange",
    # Learning rates.
    "warmup-start",
    "warmup-groups",
    "partial-offload",
    # Building and loading.
    "sequence-parallel-groups",
    "partitioned-writes",
    "unconverted-weights",
    "missing-engine",
    "init-step",
    "fp32-buffers",
    "fp32-list",
    "fp8-cast",
    "reload-states",
    "resume-clip-limit",
    "hpz-stale-copy",
    "resume-masters",
    "zero3-weights-load",
    "universal-resume",
    # Exports.
    "placeholder-save",
    "missing-export",
    # Crashes and hangs.
    "empty-group",
    "frozen-recompute",
    "no-sync",
    "gather-dtypes",
    "inflight-params",
    "eval-mode",
    "forwarding-wrappers",
    "skipped-experts",
    # CPU ranks.
    "gloo-gather",
    "cpu-reduction",
    "cpu-flat-buffer",
    "cpu-checkpointing",
)
PATCHES: tuple[Patch, ...] = (
    *(import_module(f"{__name__}.{name.replace('-', '_')}").PATCH for name in WITH_PAGES),
    *TABLE,
)
PATCH_NAMES = tuple(patch.name for patch in PATCHES)
NOTICES_AND_STOPS = tuple(row for row in TABLE if not row.repairs)


def remark_on_crashes(acted: Container[str]) -> list[str]:
    """Takes the names of the patches that have acted. Returns a sentence on those against a crash, if there are any."""
    names = [patch.name for patch in PATCHES if patch.harm is Harm.CRASH and patch.name in acted]
    return [f"Without {', '.join(names)}, this run could have crashed or hung."] if names else []
