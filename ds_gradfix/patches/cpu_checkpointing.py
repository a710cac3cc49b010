"""DeepSpeed's own activation checkpointing creates a stream that it never uses, and the CPU has none."""

from typing import Any

import wrapt

from ..compat.hooks import Call, process
from ..run_info import Harm
from .patch import Affected, Patch


class WithStream(wrapt.ObjectProxy):
    def Stream(self, **options: Any) -> None:
        return None


def allow_stream(get_accelerator: Call, _: None) -> object:
    accelerator = get_accelerator.proceed()
    return WithStream(accelerator) if accelerator.Stream is None else accelerator


PATCH = Patch(
    name="cpu-checkpointing",
    summary="deepspeed.checkpointing.checkpoint raises a TypeError.",
    affects=(Affected((">=0.12.3,<=0.19.7",), "any config", lambda run: True),),
    precondition="the ranks run on CPUs, and use DeepSpeed's own activation checkpointing",
    precaution=True,
    process_hooks=(process.CHECKPOINTING_ACCELERATOR.on(allow_stream),),
    harm=Harm.CRASH,
)
