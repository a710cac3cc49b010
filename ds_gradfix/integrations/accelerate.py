"""Warns that Accelerator.clip_grad_norm_ ignores its limit under DeepSpeed."""

import math
from typing import Any

from .integration import Function, Host, Integration
from .training_loop import engine_of


def integrate(module: Any, host: Host) -> None:
    warned = False

    def check_limit(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal warned
        asked = args[1] if len(args) > 1 else kwargs.get("max_norm")
        adapter = None if warned else host.adapter_of(engine_of(accelerator))
        # Trainer passes inf just to read the norm.
        if adapter is not None and isinstance(asked, (int, float)) and asked not in (math.inf, adapter.clip_limit):
            warned = True
            adapter.engine.warn(
                f"accelerator.clip_grad_norm_ was given {asked:g}, which has no effect: DeepSpeed has already stepped, "
                f"with a clip limit of {adapter.clip_limit or 'none'}. "
                f'Put "gradient_clipping": {asked:g} in its config.'
            )
        return original(accelerator, *args, **kwargs)

    host.wrap(module, "Accelerator.clip_grad_norm_", check_limit)


CLIP_WARNING = Integration(
    name="accelerate-clip-warning",
    summary="Warns that the limit given to clip_grad_norm_ has no effect.",
    module="accelerate.accelerator",
    install=integrate,
)
