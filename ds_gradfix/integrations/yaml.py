"""Lets PyYAML write the reported norm as the float that it is. PyYAML goes by the exact type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..compat.reported_norm import ReportedNorm
from ..runtime.replacements import Replacements
from ..settings import Settings


def integrate(module: Any, replacements: Replacements, settings: Callable[[], Settings]) -> None:
    # This stays after unapply(), as the norms that a script has kept do.
    for dumper in (
        module.representer.SafeRepresenter,
        module.representer.Representer,
        module.SafeDumper,
        module.Dumper,
    ):
        dumper.yaml_representers[ReportedNorm] = lambda dumper, norm: dumper.represent_float(float(norm))
