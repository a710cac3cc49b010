"""Lets PyYAML write the reported norm as the float that it is. PyYAML goes by the exact type."""

from __future__ import annotations

from typing import Any

from ..compat.reported_norm import ReportedNorm
from .integration import Host, Integration


def integrate(module: Any, host: Host) -> None:
    # Nothing is wrapped. This stays after unapply(), as the norms that a script has kept do.
    if not host.on:
        return
    representer = module.representer
    for dumper in (representer.SafeRepresenter, representer.Representer, module.SafeDumper, module.Dumper):
        dumper.yaml_representers[ReportedNorm] = lambda dumper, norm: dumper.represent_float(float(norm))


NORM = Integration(name="yaml-norm", summary="Lets PyYAML write the reported norm.", module="yaml", install=integrate)
