"""ZeRO-3's blocking gather makes every buffer in the dtype of the first weight."""

from ..compat import gathering
from ..compat.hooks import process
from ..compat.hooks.process_calls import OfTensors
from ..run_info import Family, Harm
from .patch import Affected, Patch


def gather_each_dtype(gather: OfTensors, init: object) -> object:
    params = gather.tensors
    dtypes = dict.fromkeys(map(gathering.partition_dtype, params))
    if len(dtypes) < 2:
        return gather.proceed()
    for dtype in dtypes:
        gather.tensors = [param for param in params if gathering.partition_dtype(param) == dtype]
        gather.proceed()
    gather.acted()
    return None


PATCH = Patch(
    name="gather-dtypes",
    summary="Gathering weights of several dtypes raises an error.",
    affects=(Affected((">=0.12.3,<=0.19.2",), "ZeRO-3", lambda run: run.family is Family.ZERO3),),
    precondition="the weights have several dtypes, as fp32 adapters on a bf16 model have on 0.19.2",
    process_hooks=(process.BLOCKING_GATHER.on(gather_each_dtype),),
    harm=Harm.CRASH,
    often_affects=(
        Affected(
            ("==0.19.2",),
            "LoRA's adapters stay in fp32, as PEFT makes them",
            lambda run: run.recipe.lora is not False and run.precision != "fp32",
        ),
    ),
)
