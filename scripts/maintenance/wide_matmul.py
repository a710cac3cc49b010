"""Lets a real model train on the CPU in half precision, at a bearable speed."""

from __future__ import annotations

import contextlib
from typing import Any


def half_matmul_in_fp32() -> contextlib.AbstractContextManager[Any]:
    """Most CPUs multiply bf16 matrices very slowly; an accelerator also sums in fp32."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    products = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default}

    class Widened(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator in products and args[0].dtype in (torch.bfloat16, torch.float16):
                return operator(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
            return operator(*args, **kwargs or {})

    return Widened()
