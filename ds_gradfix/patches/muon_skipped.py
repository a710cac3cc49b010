"""DeepSpeed's Muon leaves the orthogonalising to ZeRO's reduction. Where that does not run, nothing does it."""

from ..run_info import ZERO_FAMILIES, Family
from ._muon_in_step import affecting, muon_patch

PATCH = muon_patch(
    "muon-skipped",
    "Muon's matrices are trained with plain SGD.",
    affecting(
        ">=0.17.6,<=0.19.6",
        "Muon without ZeRO",
        lambda run: run.family not in (*ZERO_FAMILIES, Family.BF16),
        name="without zero",
    ),
    affecting(
        ">=0.17.6,<=0.19.7",
        "Muon under ZeRO-1/2 with offload",
        lambda run: run.family is Family.ZERO12 and run.offload,
        name="offload",
    ),
    affecting(">=0.18.5,<=0.19.6", "Muon with BF16_Optimizer", lambda run: run.family is Family.BF16, name="bf16"),
    alters_resume="The matrices now get Muon's steps, which are far larger than SGD's. Check the learning rate.",
)
