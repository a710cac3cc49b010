from dataclasses import replace

from .scenario import FAMILIES, Scenario, on_family

_IMMEDIATE = {"bf16": {"enabled": True, "immediate_grad_update": True}}

SCENARIOS = [
    on_family("bf16-clearing", "bf16-optimizer", "two-forwards", loss="twice", accumulation=2),
    Scenario(
        "bf16-clearing",
        "bf16-optimizer-immediate",
        replace(FAMILIES["bf16-optimizer"], loss="twice", checkpointing="reentrant", config=_IMMEDIATE),
        (">=0.13.3",),
    ),
]
