"""Watchers: they tell users why, and change no weight."""

from .audit import Audit
from .bad_steps import BadSteps
from .clip_limit import ClipLimit
from .dead_parameters import DeadParameters

WATCHERS = (Audit, DeadParameters, BadSteps, ClipLimit)
