"""The engine casts the whole model to half precision, and with it fp32 buffers such as RoPE's frequencies.

zero.Init rounds them even earlier, since it casts a new tensor whatever dtype was asked for.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..compat import own_dtypes
from ..compat.engine import Engine
from ..compat.hooks import process
from ..compat.hooks.calls import EngineBuild
from ..compat.hooks.process_calls import WrapConstructor
from ..run_info import Family, Feature, Harm
from ..utils.lazy import torch
from ..utils.types import Tensor
from .patch import Affected, Patch


@contextmanager
def frequencies_kept(build: EngineBuild, engine: Engine) -> Iterator[None]:
    kept = own_dtypes.in_fp32(own_dtypes.rope_frequencies(build.model))
    yield
    if not engine.section("data_types").get("buffer_dtype"):  # From 0.19.2, a config can ask for the cast.
        build.acted(sum(own_dtypes.widen(*each) for each in kept.items()))


@contextmanager
def all_buffers_kept(build: EngineBuild, engine: Engine) -> Iterator[None]:
    """A norm layer's statistics must have the dtype of its weights, so they are left to the cast."""
    norm = torch.nn.modules.batchnorm._NormBase
    kept = own_dtypes.in_fp32(slot for slot in own_dtypes.buffers(build.model) if not isinstance(slot[0], norm))
    yield
    if sum(own_dtypes.widen(*each) for each in kept.items()):
        engine.features.add(Feature.FP32_BUFFERS)
        build.acted()


def heed_fp32(wrap: WrapConstructor, _: None) -> object:
    """Only RoPE's code gets its way. A weight that asks for fp32 must still get the dtype of the others."""
    casting, acted = wrap.proceed(), wrap.counter()
    wrap.dtype = torch.float32
    exact = wrap.proceed()

    def construct(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("dtype") == torch.float32 and own_dtypes.computes_rope_frequencies(sys._getframe(1)):
            acted()
            return exact(*args, **kwargs)
        return casting(*args, **kwargs)

    return construct


PATCH = Patch(
    name="fp32-buffers",
    summary="fp32 buffers, such as RoPE's frequencies, are rounded, so they differ between training and serving.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.1",),
            "fp16 or bf16",
            lambda run: run.precision != "fp32",
            feature=Feature.FP32_BUFFERS,
        ),
        Affected(
            (">=0.12.3,<=0.20.2",),
            "fp16 or bf16 under zero.Init",
            lambda run: run.precision != "fp32" and run.family is Family.ZERO3,
            name="zero init",
            feature=Feature.ROPE_UNDER_INIT,
        ),
    ),
    around_build=frequencies_kept,
    around_build_if_enabled=all_buffers_kept,
    process_hooks=(process.WRAP_CONSTRUCTOR.on(heed_fp32),),
    harm=Harm.SLIGHT,
)
