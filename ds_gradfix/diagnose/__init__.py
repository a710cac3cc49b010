"""Watchers: they tell users why, and change no weight."""

from .audit import Audit
from .bad_steps import BadSteps
from .clip_limit import ClipLimit
from .dead_parameters import DeadParameters
from .outsiders import Outsiders

WATCHERS = (Audit, Outsiders, DeadParameters, BadSteps, ClipLimit)
