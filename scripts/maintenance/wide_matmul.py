"""Lets a real model train on the CPU in half precision, at a bearable speed."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def half_matmul_in_fp32() -> Iterator[None]:
    """Multiplies half-precision matrices in fp32. Most CPUs are very slow in bf16, and a GPU also sums in fp32.

    It replaces three kernels. A dispatch mode would add a Python call to every other operator, and so distort timings.
    """
    import torch

    def widened(product: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*factors: Any, **options: Any) -> Any:
            wide = [each.float() if each.dtype in (torch.bfloat16, torch.float16) else each for each in factors]
            # The variant with `out` is another operator, which still has its own kernel.
            return product(*wide, **options, out=wide[0].new_empty(0)).to(factors[0].dtype)

        return kernel

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is replaced.
        for name in ("mm", "addmm", "bmm"):
            library.impl(name, widened(getattr(torch, name)), "CPU")
    try:
        yield
    finally:
        library._destroy()
