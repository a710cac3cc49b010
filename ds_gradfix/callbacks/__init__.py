"""Watchers: they tell users why, and change no weight."""

from .bad_steps import BadSteps
from .clip_limit import ClipLimit
from .dead_parameters import DeadParameters
from .handover import Handover
from .outsiders import Outsiders
from .script_features import ScriptFeatures

CALLBACKS = (Outsiders, DeadParameters, BadSteps, ClipLimit, Handover, ScriptFeatures)
