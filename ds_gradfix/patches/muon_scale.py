"""Muon's update replaces the gradient inside DeepSpeed's reduction, where no wrapper can get between the two."""

from __future__ import annotations

from ..facts import ZERO_FAMILIES, Family, OptimizerKind, Run, Symptom
from .patch import Affected, Patch


def needed(run: Run) -> bool:
    accumulates_updates = run.family is Family.ZERO3 and run.accumulation_steps > 1
    scaled = "fp16" in (run.precision, run.autocast)
    return run.kind is OptimizerKind.MUON and run.family in ZERO_FAMILIES and (scaled or accumulates_updates)


PATCH = Patch(
    name="muon-scale",
    summary="Muon's update is divided by the loss scale, or under ZeRO-3 grows with the accumulation steps.",
    affects=(Affected((">=0.17.6,<=0.19.7",), "Muon in fp16, or under ZeRO-3 with accumulation", needed),),
    workaround=(
        'Use bf16 with ZeRO-1 or ZeRO-2 and no offload, or DeepSpeed 0.20.3. Either way set "gradient_clipping": 0, '
        "since DeepSpeed would clip Muon's update."
    ),
    symptoms=(Symptom.MUON_SIZE,),
)
