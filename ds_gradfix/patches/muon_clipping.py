"""ZeRO replaces the gradient with Muon's update, which has a fixed size, and then clips that."""

from ..run_info import ZERO_FAMILIES
from ._muon_in_step import affecting, muon_patch

PATCH = muon_patch(
    "muon-clipping",
    "Clipping divides Muon's finished update by its own norm, so every step is several times too small.",
    affecting(">=0.17.6", "Muon under ZeRO, with clipping", lambda run: run.family in ZERO_FAMILIES and run.clipping),
    alters_resume="Clipping no longer shrinks Muon's steps, so they are several times larger. Check the learning rate.",
)
