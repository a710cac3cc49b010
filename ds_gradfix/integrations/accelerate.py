"""Warns that Accelerator.clip_grad_norm_ ignores its limit under DeepSpeed."""

from __future__ import annotations

import functools
import math
from typing import Any

from .integration import Function, Host, Integration
from .training_loop import engine_of


def integrate(module: Any, host: Host) -> None:
    warned = False

    def check_limit(accelerator: Any, asked: float) -> None:
        nonlocal warned
        adapter = host.adapter_of(engine_of(accelerator))
        # Trainer passes inf just to read the norm.
        if adapter is None or asked in (math.inf, adapter.clip_limit):
            return
        warned = True
        adapter.engine.warn(
            f"accelerator.clip_grad_norm_ was given {asked:g}, which has no effect: DeepSpeed has already stepped, "
            f"with a clip limit of {adapter.clip_limit or 'none'}. "
            f'Put "gradient_clipping": {asked:g} in its config.'
        )

    def watch_limit(original: Function) -> Function:
        @functools.wraps(original)
        def clip_grad_norm_(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            asked = args[1] if len(args) > 1 else kwargs.get("max_norm")
            if not warned and host.on and isinstance(asked, (int, float)):
                check_limit(accelerator, asked)
            return original(accelerator, *args, **kwargs)

        return clip_grad_norm_

    host.wrap(module, "Accelerator.clip_grad_norm_", watch_limit)


CLIP_WARNING = Integration(
    name="accelerate-clip-warning",
    summary="Warns that the limit given to clip_grad_norm_ has no effect.",
    module="accelerate.accelerator",
    install=integrate,
)
