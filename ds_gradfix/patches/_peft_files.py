"""Tells which weights go into the file of a PEFT adapter."""

from collections.abc import Mapping
from contextlib import suppress

from ..utils.types import Module, Tensor


def is_adapter_key(model: Module, key: str) -> bool:
    """PEFT puts an adapter's name into each of its keys. It saves a prompt encoder's output, and not its weights."""
    parts = key.split(".")
    return parts[0] != "prompt_encoder" and any(name in parts for name in getattr(model, "peft_config", ()))


def may_be_saved(model: Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PEFT may also take other weights that train, and frozen embeddings that were resized or have an adapter."""
    kept: set[Tensor] = set()
    for end in ("input", "output"):
        with suppress(AttributeError, NotImplementedError):  # The model has no such table.
            kept.update(getattr(model, f"get_{end}_embeddings")().parameters())
    return {key: it for key, it in weights.items() if it.requires_grad or it in kept or is_adapter_key(model, key)}


def saves_only_adapters(model: Module) -> bool:
    is_peft = any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)
    return is_peft or has_injected_adapters(model)


def has_injected_adapters(model: Module) -> bool:
    """Says whether transformers' own add_adapter() or load_adapter() was used."""
    return bool(vars(model).get("_hf_peft_config_loaded"))
