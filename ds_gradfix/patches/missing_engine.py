"""Only an engine gathers a partitioned model's weights. Without one, a layer fails on the shape of a placeholder."""

import functools
from typing import Any

from ..compat import own_partition
from ..compat.hooks import process
from ..compat.hooks.calls import OfModel
from ..errors import GradfixError
from ..interrupts import reraise_if_from_script
from ..run_info import Family, Harm
from ..utils.types import Module
from .patch import EVERY_RELEASE, Affected, Patch

# torch calls this attribute in place of the module. Unlike a hook, it is left out of copies and pickles.
_CALL = "_compiled_call_impl"
_ABOUT_SHAPES = (RuntimeError, AssertionError, IndexError, ValueError)  # A subclass has another cause, such as memory.


def _explaining(module: Module, /, *args: Any, **kwargs: Any) -> object:
    try:
        return module._call_impl(*args, **kwargs)
    except _ABOUT_SHAPES as error:
        reraise_if_from_script(error)
        if type(error) in _ABOUT_SHAPES and any(map(own_partition.is_placeholder, module.parameters(recurse=False))):
            raise GradfixError(
                f"{type(module).__name__} failed ({error}). Its weights are empty, because ZeRO-3 has partitioned them "
                "and no engine gathers them. That happens to every model that is built under zero.Init, or that "
                "transformers loads while a ZeRO-3 config is set. Give this model an engine of its own with "
                "deepspeed.initialize(), or load it before that config exists."
            ).with_traceback(error.__traceback__) from None
        raise


def explain_until_hooked(built: OfModel, init: object) -> None:
    built.proceed()
    module = built.model
    if any(map(own_partition.is_partitioned, module.parameters(recurse=False))):
        vars(module).setdefault(_CALL, functools.partial(_explaining, module))


def hand_over(hook: OfModel, offload: object) -> None:
    hook.proceed()
    for module in hook.model.modules():
        if getattr(vars(module).get(_CALL), "func", None) is _explaining:
            del vars(module)[_CALL]


PATCH = Patch(
    name="missing-engine",
    summary="A partitioned model that has no engine fails with an error about a shape, which hides the cause.",
    affects=(Affected(EVERY_RELEASE, "ZeRO-3", lambda run: run.family is Family.ZERO3),),
    precondition="a second model, such as a teacher, is built under zero.Init and runs without an engine",
    process_hooks=(process.MODULE_BUILT.on(explain_until_hooked), process.HOOK_MODULES.on(hand_over)),
    harm=Harm.CRASH,
    only_explains=True,
)
