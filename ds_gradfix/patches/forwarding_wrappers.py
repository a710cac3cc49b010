"""ZeRO-3 asks `hasattr` whether a module has its backward hooks, so a wrapper that forwards attributes gets none."""

from ..compat import backward_hooks
from ..compat.hooks import process
from ..compat.hooks.calls import OfModel
from ..run_info import Family, Harm
from .patch import Affected, Patch


def hide_from_wrappers(register: OfModel, offload: object) -> None:
    """From 0.16.5, the hooks are made as the modules are registered, children first."""
    hidden = register.memory(backward_hooks.HiddenHooks)
    try:
        register.proceed()
        hidden.hide(register.model)
    finally:
        if backward_hooks.is_root(offload, register.model):
            hidden.restore()


def make_before_forward(build: OfModel, offload: object) -> None:
    """Before 0.16.5, the hook that gathers is made as a forward ends. Only a wrapper with weights misses it."""
    build.proceed()
    for module in build.model.modules():
        if list(module.parameters(recurse=False)) and backward_hooks.may_forward_attributes(module):
            backward_hooks.make_gathering_hook(offload, module)


PATCH = Patch(
    name="forwarding-wrappers",
    summary="A wrapper module raises \"no attribute 'ds_grads_remaining'\", or its backward finds empty weights.",
    affects=(Affected((">=0.13.2,<=0.19.2",), "ZeRO-3", lambda run: run.family is Family.ZERO3),),
    precondition="a module forwards unknown attributes to one inside it, as with PEFT's modules_to_save",
    precaution=True,
    process_hooks=(process.REGISTER_MODULE.on(hide_from_wrappers), process.HOOK_MODULES.on(make_before_forward)),
    harm=Harm.CRASH,
    often_affects=(
        Affected(
            (">=0.16.5,<=0.19.2",),
            "LoRA has modules_to_save, as for a classifier, with peft 0.14 or later",
            lambda run: run.recipe.lora is not False,
        ),
    ),
)
