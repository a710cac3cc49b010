"""Finds out whether the script has customised what a checkpoint holds, or what a load restores."""

from ...utils.introspection import script_overrides
from ..optimizers.adapter import OptimizerAdapter

_ENGINE_METHODS = ("save_checkpoint", "load_checkpoint", "module_state_dict", "load_module_state_dict")
_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
_HOOKS = (
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    *(f"_optimizer_{way}state_dict_{when}_hooks" for way in ("", "load_") for when in ("pre", "post")),
)


def has_own_state_dict(adapter: OptimizerAdapter) -> bool:
    """A script that has one may save or load other values than those in use, or leave some out."""
    owners = (*adapter.engine.model.modules(), adapter.wrapper, *adapter.inner_optimizers)
    return script_overrides(adapter.engine.raw, *_ENGINE_METHODS) or any(map(_is_customised, owners))


def _is_customised(owner: object) -> bool:
    return any(vars(owner).get(hooks) for hooks in _HOOKS) or script_overrides(owner, *_METHODS)
