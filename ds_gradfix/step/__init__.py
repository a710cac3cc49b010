"""One optimizer step: its phases, its verdict and its record. Nothing here imports DeepSpeed or torch."""

from .layers import LayerNorms
from .record import History, Incident, StepRecord
from .step import Gradient, Listener, Phase, Rule, SkipReason, Step

__all__ = [
    "Gradient",
    "History",
    "Incident",
    "LayerNorms",
    "Listener",
    "Phase",
    "Rule",
    "SkipReason",
    "Step",
    "StepRecord",
]
