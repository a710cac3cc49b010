"""Muon needs a matrix's whole gradient, and reduce_scatter gives each rank only its own part of it."""

from ..run_info import Family
from ._muon_in_step import affecting, muon_patch

PATCH = muon_patch(
    "muon-reduction",
    "Muon orthogonalises a gradient that is only partly reduced, for each matrix that spans two ranks.",
    affecting(
        ">=0.17.6,<=0.19.2",
        "Muon under ZeRO-1/2 with reduce_scatter",
        lambda run: run.family is Family.ZERO12 and run.reduce_scatter,
    ),
)
