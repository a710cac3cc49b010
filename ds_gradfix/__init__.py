"""Makes DeepSpeed's gradient path do what plain PyTorch does.

With DS_GRADFIX set, Python imports this module at start-up, so it loads the rest only on first use.
"""

from __future__ import annotations

import importlib

from . import startup
from .version import __version__ as __version__

TYPE_CHECKING = False  # Importing typing would cost more than the rest of this module.
if TYPE_CHECKING:
    from .audit import AuditRecord, Finding
    from .errors import GradfixError
    from .gradients import params_with_grad
    from .runtime.lifecycle import apply, unapply
    from .runtime.status import Status, last_audit, last_incident, last_step, layer_norms, status
    from .step import Incident, LayerNorms, StepRecord

__all__ = [
    "AuditRecord",
    "Finding",
    "GradfixError",
    "Incident",
    "LayerNorms",
    "Status",
    "StepRecord",
    "apply",
    "last_audit",
    "last_incident",
    "last_step",
    "layer_norms",
    "params_with_grad",
    "status",
    "unapply",
]

_EXPORTS_OF = {
    "audit": ("AuditRecord", "Finding"),
    "errors": ("GradfixError",),
    "gradients": ("params_with_grad",),
    "runtime.lifecycle": ("apply", "unapply"),
    "runtime.status": ("Status", "last_audit", "last_incident", "last_step", "layer_norms", "status"),
    "step": ("Incident", "LayerNorms", "StepRecord"),
}


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS_OF.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _activate() -> None:
    from .runtime.lifecycle import apply_from_environment

    apply_from_environment()


startup.activate_if_asked(_activate)
