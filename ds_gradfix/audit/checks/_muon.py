"""Bounds the size of the orthogonalised matrix that ZeRO hands to Muon, which is not linear in the gradient."""

import math

from ...compat import gradient_path
from ...fingerprint.layout import Layout
from ...run_info import Symptom
from ...utils.naming import grouped
from ...utils.types import Tensor
from ..record import Discrepancy
from .update import UpdateCheck

# Newton-Schulz takes the largest singular value to between 0.7 and 1.2, and no other beyond that.
_SMALLEST, _LARGEST = 0.5, 1.5
_ABOVE_EPSILON = 1e-4  # Muon does not normalise a gradient of about 1e-7.


def judge_muon(layout: Layout, gradient_norms: Tensor, received_norms: Tensor) -> list[Discrepancy]:
    sizes = {}
    for param, name, gradient, size in zip(
        layout.params, layout.names, gradient_norms.tolist(), received_norms.tolist()
    ):
        shape = gradient_path.shape_orthogonalised(param)
        if len(shape) == 2 and gradient > _ABOVE_EPSILON and not _SMALLEST <= size <= _LARGEST * math.sqrt(max(shape)):
            sizes[name] = size
    if not sizes:
        return []
    name, size = next(iter(sizes.items()))
    headline = f"Muon's update is too {'small' if size < _SMALLEST else 'large'} to be orthogonal in {grouped(sizes)}."
    explanation = f"That of {name} has a norm of {size:.3g}. It was scaled or clipped after it was orthogonalised."
    return [Discrepancy(UpdateCheck.name, Symptom.MUON_SIZE, list(sizes), headline, explanation)]
