"""Gives fairscale's FSDP the plugin's rule for which parameters have a gradient."""

from typing import Any

from ..gradients import params_with_grad
from ..run_info import Role
from .integration import Host, Integration


def integrate(module: Any, host: Host) -> None:
    def follow_rule(original: property) -> property:
        def getter(fsdp: Any) -> Any:
            return params_with_grad(fsdp.parameters()) if host.on else original.__get__(fsdp)

        return property(getter, doc=params_with_grad.__doc__)

    host.replace(module, "FullyShardedDataParallel.params_with_grad", follow_rule)


FSDP = Integration(
    name="fairscale-fsdp",
    summary="Leaves frozen parameters out of FSDP's params_with_grad.",
    module="fairscale.nn.data_parallel.fully_sharded_data_parallel",
    install=integrate,
    requires=(Role.PRESERVE_FROZEN,),
)
