"""ZeRO-1/2 flattens the weights with autograd on, and gloo cannot then gather into that buffer."""

from ..compat.hooks import Call, process
from ..run_info import Family, Harm
from .patch import Affected, Patch


def detach(flatten: Call, optimizer: object) -> object:
    return flatten.proceed().detach()


PATCH = Patch(
    name="cpu-flat-buffer",
    summary='The first step raises "a view is being modified inplace".',
    affects=(Affected((">=0.12.4,<0.13", ">=0.18.7,<0.19"), "ZeRO-1/2", lambda run: run.family is Family.ZERO12),),
    precondition="the ranks run on CPUs",
    precaution=True,
    process_hooks=(process.FLATTEN.on(detach),),
    harm=Harm.CRASH,
)
