"""Shows Accelerator.clip_grad_norm_ to the engine's hooks. Under DeepSpeed, accelerate itself ignores the limit."""

from types import MethodType
from typing import Any

from ..compat.hooks import points
from .integration import Function, Host, Integration
from .training_loop import engine_of


def integrate(module: Any, host: Host) -> None:
    def announce(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        method = MethodType(original, accelerator)
        return host.reach(points.SCRIPT_CLIP, engine_of(accelerator), method, *args, **kwargs)

    host.wrap(module, "Accelerator.clip_grad_norm_", announce)


CLIP_WARNING = Integration(
    name="accelerate-clip-warning",
    summary="Shows the patches and the audit the limit that is given to clip_grad_norm_.",
    module="accelerate.accelerator",
    install=integrate,
)
