"""Muon needs a matrix's whole gradient, and reduce_scatter gives each rank only its own part of it."""

from __future__ import annotations

from ..facts import Family, OptimizerKind
from .patch import Affected, Patch

PATCH = Patch(
    name="muon-reduction",
    summary="Muon orthogonalises a gradient that is only partly reduced, for each matrix that spans two ranks.",
    affects=(
        Affected(
            (">=0.17.6,<=0.19.2",),
            "Muon under ZeRO-1/2 with reduce_scatter",
            lambda run: run.kind is OptimizerKind.MUON and run.family is Family.ZERO12 and run.reduce_scatter,
        ),
    ),
    workaround='Set "reduce_scatter": false, or use DeepSpeed 0.20.3. Either way set "gradient_clipping": 0.',
)
