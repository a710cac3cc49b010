"""Muon's momentum takes in the gradient during the reduction, before it is known whether the step is skipped."""

from ..run_info import Family
from ._muon_in_step import affecting, muon_patch

PATCH = muon_patch(
    "muon-momentum",
    "A step that is skipped still leaves its gradient in Muon's momentum, and a NaN stays there forever.",
    affecting(
        ">=0.17.6,<=0.19.7",
        "Muon under ZeRO-1/2",
        lambda run: run.family is Family.ZERO12,
        name="zero12",
        only_skips=True,
    ),
    affecting(">=0.18.9", "Muon under ZeRO-3", lambda run: run.family is Family.ZERO3, name="zero3", only_skips=True),
    precondition="a step is skipped",
)
