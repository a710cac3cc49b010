"""Callbacks observe a run, and report on it. They change no weight. To add one, write a module and list it here."""

from .auditor import Audit
from .bad_steps import BadSteps
from .bare_backward import BareBackward
from .base import Callback
from .cleared_parts import ClearedParts
from .clip_limit import ClipLimit
from .dead_parameters import DeadParameters
from .forwards import StepForwards
from .framework_settings import FrameworkSettings
from .ignored_clipping import IgnoredClipping
from .journal_fingerprints import JournalFingerprints
from .journal_recorder import JournalRecorder
from .layer_norms import LayerNormsCallback
from .losses import StepLosses
from .spikes import Spikes
from .two_counts import TwoCounts
from .unmanaged_edit import UnmanagedEdit
from .unoptimized_parameters import UnoptimizedParameters
from .verdicts import Verdicts

# They are called in this order. Each comes after those whose results it reads. The journal comes before BadSteps and
# the audit, which may stop the run, so that the last step is still recorded.
CALLBACKS: tuple[type[Callback], ...] = (
    StepLosses,
    StepForwards,
    LayerNormsCallback,
    Verdicts,
    JournalRecorder,
    JournalFingerprints,
    Spikes,
    UnoptimizedParameters,
    DeadParameters,
    BadSteps,
    ClipLimit,
    FrameworkSettings,
    UnmanagedEdit,
    TwoCounts,
    IgnoredClipping,
    ClearedParts,
    BareBackward,
    Audit,
)
