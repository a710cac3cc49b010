"""Reduces the gradients of thousands of ranks in one process, and has the audit judge the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ds_gradfix.audit.checks._comparison import Comparison, Sums
from ds_gradfix.audit.checks._parts import Part, Scales
from ds_gradfix.audit.checks._tolerance import Tolerance, unit_roundoff
from ds_gradfix.fingerprint.sketch import fingerprint


class Parts(NamedTuple):
    """One gradient for each rank."""

    values: torch.Tensor  # These are in bf16, with each rank's tensors end to end.
    sizes: Sequence[int]
    fingerprints: torch.Tensor  # Its axes are the rank, the tensor, and the linear numbers with the sum of squares.

    def of(self, ranks: torch.Tensor, factors: torch.Tensor) -> Parts:
        """The factors are powers of two, which round nothing."""
        fingerprints = self.fingerprints[ranks].mul_(factors.view(-1, 1, 1))
        fingerprints[:, :, -1] *= factors.unsqueeze(1)
        return Parts(self.values[ranks].mul_(factors.unsqueeze(1)), self.sizes, fingerprints)


class Verdict(NamedTuple):
    error: float  # This is that of the worst tensor.
    is_off: bool
    is_rounded: bool
    named: tuple[int, float] | None  # This is the likeliest rank, and the weight of its part.


def noise(ranks: int, common: float, seed: int, tensors: int = 16, width: int = 1024) -> Parts:
    """The ranks have the share `common` of their variance in common."""
    generator = torch.Generator().manual_seed(seed)
    own, shared = (torch.randn(count, tensors, width, generator=generator) for count in (ranks, 1))
    return _of_short_tensors(own.mul_((1 - common) ** 0.5).add_(shared * common**0.5))


def in_clusters(parts: Parts, size: int, share: float) -> Parts:
    """Takes noise, and gives each `size` neighbouring ranks this share in common, as a sorted data set would."""
    values = parts.values.float()
    centres = values.flip(1)[::size].repeat_interleave(size, 0)[: len(values)]
    return _of_short_tensors(
        (values * (1 - share) ** 0.5 + centres * share**0.5).view(len(values), len(parts.sizes), -1)
    )


def _of_short_tensors(tensors: torch.Tensor) -> Parts:
    """A tensor that is no longer than a fingerprint is its own."""
    exact = (values := tensors.bfloat16()).float()
    sizes = [tensors.shape[2]] * tensors.shape[1]
    return Parts(values.flatten(1), sizes, torch.cat([exact, exact.square().sum(2, keepdim=True)], 2))


def of_language_model(ranks: int, width: int = 1024) -> Parts:
    """Each rank gives a small, untrained GPT-2 another passage of Python's manual."""
    from pydoc_data.topics import topics

    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    params, values, fingerprints = list(model.parameters()), [], []
    for passage in text[: 32 * ranks].view(ranks, 1, 32):
        gradients = [each.bfloat16() for each in torch.autograd.grad(model(passage, labels=passage).loss, params)]
        values.append(torch.cat([each.flatten() for each in gradients]))
        fingerprints.append(torch.stack([fingerprint(each, width=width) for each in gradients]))
    return Parts(torch.stack(values), [each.numel() for each in params], torch.stack(fingerprints))


def in_a_ring(values: torch.Tensor, dtype: torch.dtype, weights: dict[int, float]) -> torch.Tensor:
    """Every element starts at rank 0, which is the hardest case for the last ranks."""
    total = torch.zeros(values.shape[1], dtype=dtype)
    for rank, part in enumerate(values):
        total += part * weights[rank] if rank in weights else part
    return total.bfloat16()


def judge(parts: Parts, dtype: torch.dtype, weights: dict[int, float] | None = None) -> Verdict:
    """`weights` plants a fault: those ranks' parts count so many times."""
    own, squares = parts.fingerprints[:, :, :-1], parts.fingerprints[:, :, -1].double()
    reduced = in_a_ring(parts.values, dtype, weights or {}).split(list(parts.sizes))
    received = torch.stack([fingerprint(each, width=own.shape[2]) for each in reduced]).double()
    if own.shape[2] == parts.sizes[0] == parts.sizes[-1]:
        received[:, :-1] = torch.stack(reduced)
    expected, linear = own.sum(0).double(), received[:, :-1]
    totals = squares.sqrt().sum(0), squares.sum(0), squares.sum(0)
    elements, half = torch.tensor(parts.sizes, dtype=torch.float64), unit_roundoff([torch.bfloat16])
    sums = Sums(expected, *totals, linear, received[:, -1].sqrt(), (linear - expected).norm(dim=1), elements)
    found = Comparison(sums, Tolerance(half, half, unit_roundoff([dtype]), 1, len(own)))

    error, named = float(found.errors(found.off).max()), _likeliest(found, own.unbind())
    return Verdict(error, bool(found.off.any()), bool(found.rounded.any()), named)


def _likeliest(found: Comparison, parts: Sequence[torch.Tensor]) -> tuple[int, float] | None:
    """With one micro-batch, every rank has the same scales. Only those with a clear part would speak up."""
    scales, suspects = Scales(found, found.size > 0, found.size, 1.0), []
    clear = scales.weigh(parts, scales.residual).is_clear.nonzero().flatten().tolist()
    echo = scales.echo(parts) if clear else None
    for rank in clear:
        suspect = scales.suspect(own := [Part(parts[rank], None)])
        if suspect and (found.off.any() or scales.shows_without(echo - scales.echo([parts[rank]]), suspect, own)):
            suspects.append((suspect.explained, rank, suspect.weights[0][2]))
    return max(suspects)[1:] if suspects else None
