"""The engine casts the whole model to half precision, and with it fp32 buffers such as RoPE's frequencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..compat.hooks.calls import EngineBuild
from ..run_info import Harm
from ..utils.lazy import torch
from .patch import Affected, Patch


@contextmanager
def buffers_kept(build: EngineBuild) -> Iterator[None]:
    """A norm layer's statistics must have the dtype of its weights, so they are left to the cast."""
    modules = (each for each in build.model.modules() if not isinstance(each, torch.nn.modules.batchnorm._NormBase))
    buffers = ((module, *each) for module in modules for each in module.named_buffers(recurse=False))
    kept = [(module, name, buffer.data) for module, name, buffer in buffers if buffer.dtype == torch.float32]
    yield
    for module, name, values in kept:
        if (cast := getattr(module, name)).dtype != torch.float32:
            setattr(module, name, values.to(cast.device))


PATCH = Patch(
    name="fp32-buffers",
    summary="fp32 buffers, such as RoPE's frequencies, are rounded, so they differ between training and serving.",
    precaution=True,
    affects=(Affected((">=0.12.3,<=0.19.1",), "fp16 or bf16", lambda run: run.precision != "fp32"),),
    precondition="the model has fp32 buffers",
    opt_in=True,
    harmless=False,  # A model may rely on the cast, and a newer config can ask for it.
    around_build=buffers_kept,
    harm=Harm.SLIGHT,
)
