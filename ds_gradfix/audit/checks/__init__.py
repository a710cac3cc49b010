"""The audit's checks. Each compares one part of training with what plain PyTorch would do.

To add one, write a subclass of `Check` in a module of its own, and list it below. Modules whose names begin with an
underscore are helpers. No check may reuse a patch's judgement, since it must catch a patch that is wrong.
"""

from .base import Check
from .clipping import ClippingCheck
from .forward import ForwardCheck
from .framework import FrameworkCheck
from .gradient import GradientCheck
from .learning_rate import LearningRateCheck
from .replicas import ReplicasCheck
from .resume import ResumeCheck
from .update import UpdateCheck
from .weights import WeightsCheck

# A record lists its findings and the checks that have passed in this order.
CHECKS: tuple[type[Check], ...] = (
    GradientCheck,
    ClippingCheck,
    UpdateCheck,
    WeightsCheck,
    LearningRateCheck,
    ReplicasCheck,
    ForwardCheck,
    FrameworkCheck,
    ResumeCheck,
)
