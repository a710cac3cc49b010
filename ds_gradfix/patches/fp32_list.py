"""The engine and zero.Init both cast the buffers that a model lists to be kept in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..compat import own_dtypes
from ..compat.engine import Engine
from ..compat.hooks import process
from ..compat.hooks.calls import EngineBuild, OfModel
from ..run_info import Feature, Harm
from ..utils.lazy import torch
from ..utils.types import Dtype, Module
from .patch import Affected, Patch


def _listed(model: Module, dtype: Dtype) -> Iterator[own_dtypes.Slot]:
    return (slot for module in model.modules() for slot in own_dtypes.listed_buffers(module, dtype))


@contextmanager
def listed_buffers_kept(build: EngineBuild, engine: Engine) -> Iterator[None]:
    exact = own_dtypes.in_fp32(_listed(build.model, torch.float16))  # That dtype's list includes the other.
    yield
    build.acted(sum(own_dtypes.widen(slot, exact.get(slot)) for slot in _listed(build.model, engine.weight_dtype)))


def widen_before_load(built: OfModel, init: Any) -> object:
    """from_pretrained copies the checkpoint into these buffers long before there is an engine."""
    built.acted(sum(own_dtypes.widen(slot, None) for slot in own_dtypes.listed_buffers(built.model, init.dtype)))
    return built.proceed()


PATCH = Patch(
    name="fp32-list",
    summary="A buffer that the model lists to be kept in fp32, such as a router's bias, is rounded.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.7",),
            "fp16 or bf16, and a model with a keep-in-fp32 list",
            lambda run: run.precision != "fp32",
            feature=Feature.LISTED_BUFFER,
        ),
    ),
    around_build=listed_buffers_kept,
    process_hooks=(process.MODULE_BUILT.on(widen_before_load),),
    harm=Harm.SLIGHT,
)
