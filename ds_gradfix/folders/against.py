"""Holds an export against the fingerprints that were stored beside a checkpoint."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..audit.record import percent
from ..audit.state import BUFFERS, MASTERS, STATE_DICT, STATE_KEYS, SUMMATION, WEIGHTS, TensorFingerprint
from ..audit.state_file import Saved
from ..compat.checkpoints.contents import Checkpoint
from ..fingerprint.compare import compare
from ..fingerprint.parameter_stats import plain_name
from ..utils.stored_tensors import StoredTensor
from . import pairing
from .evidence import Evidence
from .exports import Export
from .values import Values

# Each has the unit roundoff and the smallest normal number. Wider dtypes hold every fingerprinted value exactly.
_ROUNDING = {"float16": (2.0**-11, 2.0**-14), "bfloat16": (2.0**-8, 2.0**-126)}
_MARGIN = 1.5  # Rounding loses about 0.4 to 0.6 of the roundoff, and a fingerprint's estimate of that scatters.
_COARSEST = 0.15
_SIMILAR = 0.1
_FINDINGS = {
    "differs": "These differ from the checkpoint's, by up to {worst}",
    "shape": "These have another shape than in the checkpoint",
    "missing": "The export lacks these",
}
_DOUBTS = {  # With any of these, the export is not known to hold what was trained.
    "unmatched": "These may be in the export under another name or layout",
    "merged": "The adapter may be merged into the weights, which fingerprints cannot follow",
    "no-fingerprint": "The checkpoint has no fingerprint of the whole of these",
    "converted": "These are transposed, quantised, or too small for the export's dtype",
    "own-state-dict": "These differ, but the model has its own way to save",
}
_OMISSIONS = {
    "frozen": "These frozen weights, buffers or other adapters are not in the export, or cannot be compared",
    "extra": "These match nothing in the checkpoint",
}


class _Error(NamedTuple):
    distance: float  # Both are relative to the larger tensor.
    allowed: float
    has_same_norm: bool


def _rounding(dtype: str, size: float, numel: int = 0) -> float:
    roundoff, smallest = _ROUNDING.get(dtype, (0.0, 0.0))
    return _MARGIN * roundoff * (1 + smallest * math.sqrt(numel) / size) if size else 0.0


def _has_shape(parts: Sequence[StoredTensor], shape: Sequence[int]) -> bool:
    """Axes of length 1 do not count. Several parts need only add up to the right size."""
    if len(parts) > 1:
        return sum(each.numel for each in parts) == math.prod(shape)
    return [size for size in parts[0].shape if size != 1] == [size for size in shape if size != 1]


def _error(found: Values, sources: Sequence[TensorFingerprint], is_trained: bool) -> _Error:
    """The export may hold the weights or the master weights. Rounding is allowed for only where it must have been."""
    exact = [each for each in sources if found.dtype not in _ROUNDING or found.dtype == each.dtype]
    both = compare(sources[0].values, sources[-1].values)  # A script may have swapped other weights in for the save.
    is_edited = both.error > _rounding(sources[0].dtype, both.size, found.numel)
    errors = []
    for source in sources if is_edited or not exact else exact:
        pair = compare(source.values, found.fingerprint or ())
        size = max(pair.size, pair.estimated_size)
        allowed = SUMMATION + (0.0 if source in exact else _rounding(found.dtype, size, found.numel))
        if not is_trained and found.dtype != source.dtype:  # It may come from the base model, and never was rounded.
            allowed += _rounding(source.dtype, size, found.numel)
        distance = (pair.distance / size if size else 0.0) if math.isfinite(pair.distance + size) else 1.0
        errors.append(_Error(distance, allowed, math.isclose(pair.one, pair.other, rel_tol=10 * allowed)))
    return min(errors, key=lambda each: each.distance / each.allowed)


class Comparison:
    """Gives each tensor of the checkpoint and of the export one outcome: "equal", or a key of the tables above."""

    def __init__(self, checkpoint: Checkpoint, saved: Saved, export: Export) -> None:
        self._export, self._has_own_state_dict = export, STATE_DICT in saved.left_out
        self.shapes = {plain_name(name): shape for name, shape in checkpoint.shapes.items()}
        self._tied = {plain_name(name): plain_name(owner) for name, owner in checkpoint.tied.items()}
        self.sources: dict[str, list[TensorFingerprint]] = {plain_name(name): [] for name in checkpoint.stepped}
        for kind in (WEIGHTS, MASTERS, BUFFERS):
            for label, each in saved.state.get(kind, {}).items():
                name, is_part, _ = label.partition("@")
                self.sources.setdefault(name, []).extend([] if is_part else [each])
        self._tied = {a: b for a, b in self._tied.items() if b in self.sources and a not in self.sources}
        self._buffers = set(saved.state.get(BUFFERS, ()))
        self._adapter = self._exported_adapter()
        self._trained = self._trained_names(checkpoint, saved)
        self._outcomes: dict[str, list[str]] = defaultdict(list)

    def _exported_adapter(self) -> str:
        """PEFT saves the default adapter in the folder itself, and any other in a subfolder of its name."""
        adapters = set(filter(None, map(pairing.adapter_of, self.sources)))
        named = adapters & {self._export.path.absolute().parent.name}
        return min(named or adapters) if named or len(adapters) == 1 else "default"

    def _trained_names(self, checkpoint: Checkpoint, saved: Saved) -> set[str]:
        stepped = (name for kind in (MASTERS, *STATE_KEYS) for name in saved.state.get(kind, ()))
        names = {plain_name(name).partition("@")[0] for name in (*stepped, *checkpoint.stepped)}
        if not names:  # SGD in fp32 leaves no trace of what it has stepped.
            names = set(filter(pairing.adapter_of, self.sources)) or self.sources.keys() - self._buffers
        if self._export.is_adapter:
            return {name for name in names if pairing.adapter_of(name) in (None, self._adapter)}
        return names

    def judge(self, parts: Mapping[str, list[StoredTensor]], values: Mapping[str, Values], evidence: Evidence) -> None:
        def likeness(name: str, other: str) -> int:
            if not (sources := self.sources[other]) or not values[name].numel:
                return 0
            error = _error(values[name], sources, other in self._trained)
            return (error.distance <= error.allowed) + (error.distance <= _SIMILAR)

        unread = [name for name, each in self._export.tensors.items() if each is None]
        named = pairing.by_name(dict.fromkeys([*values, *unread]), {**self.sources, **self._tied}, self._adapter)
        pairs = {name: self._tied.get(other, other) for name, other in named.items()}
        taken = set(pairs.values())
        untaken = [name for name in self.sources if name not in taken]
        # An adapter that the export lacks may be near its start of 0 or 1, and so resemble any bias or norm.
        if not self._export.is_adapter:
            untaken = [name for name in untaken if not self._is_adapters(name)]
        pairs.update(pairing.by_values([name for name in values if name not in pairs], untaken, likeness))
        absent = self.sources.keys() - set(pairs.values())
        errors = {
            name: _error(values[name], self.sources[other], other in self._trained)
            for name, other in pairs.items()
            if name in values and self.sources[other]
        }
        merged = self._merged(pairs, errors, absent)
        for name, other in pairs.items():
            outcome = "merged" if other in merged else self._outcome(other, parts.get(name, []), errors.get(name))
            is_needless = outcome in ("converted", "no-fingerprint") and other not in self._trained
            self._outcomes["frozen" if is_needless else outcome].append(name)
        self._outcomes["extra"] = [name for name in (*values, *unread) if name not in pairs]
        reported = {name for each in evidence.findings if each.kind == "missing" for name in each.tensors}
        self._judge_absent([name for name in self.sources if name in absent and name not in reported], merged)
        self._report(errors, len(pairs) - len(named), evidence)

    def _outcome(self, saved: str, parts: Sequence[StoredTensor], error: _Error | None) -> str:
        if not parts or not ("float" in parts[0].dtype or saved in self._buffers):
            return "converted"
        shape, numel = self.shapes.get(saved), sum(each.numel for each in parts)
        if not numel and shape != parts[0].shape:
            return "empty"  # That is a finding already.
        if error is None:
            return "no-fingerprint"
        if shape is not None and not _has_shape(parts, shape):
            if sorted(shape) == sorted(parts[0].shape) and error.has_same_norm:
                return "converted"
            return "own-state-dict" if self._has_own_state_dict else "shape"
        if error.distance > error.allowed:
            return "own-state-dict" if self._has_own_state_dict else "differs"
        return "equal" if error.allowed < _COARSEST else "converted"

    def _is_adapters(self, name: str) -> bool:
        """A checkpoint may leave the frozen base out."""
        return bool(self._base_under(name)) or any(word.startswith(("lora_", "ia3_")) for word in name.split("."))

    def _base_under(self, name: str) -> str:
        """PEFT keeps an adapter's tensors beside a `base_layer`. Return that module's name, or "" for other tensors."""
        words = name.split(".")
        beside = (".".join([*words[:end], "base_layer"]) for end in range(len(words) - 1, 0, -1))
        return "" if "base_layer" in words else next((it for it in beside if f"{it}.weight" in self.sources), "")

    def _merged(self, pairs: Mapping[str, str], errors: Mapping[str, _Error], absent: set[str]) -> set[str]:
        """Return an absent adapter's tensors and the weights under them, unless those are surely as they were."""
        adapter = set(filter(self._base_under, absent))
        weights = {f"{self._base_under(name)}.weight" for name in adapter}
        biases = {f"{self._base_under(name)}.bias" for name in adapter if ".lora_" not in name}  # IA3 scales them too.
        bases = (weights | biases) & set(pairs.values())
        own = [errors.get(name) for name, other in pairs.items() if other in bases]
        is_bare = all(each and each.distance <= SUMMATION for each in own)
        return set() if is_bare or self._export.is_adapter else adapter | bases

    def _judge_absent(self, absent: Sequence[str], merged: set[str]) -> None:
        """A conversion treats all layers alike, so a tensor that only some layers lack is missing."""
        present = {(pairing.pattern_of(name), name in self._trained) for name in self.sources.keys() - set(absent)}
        for name in absent:
            is_trained = name in self._trained
            is_gap = (pairing.pattern_of(name), is_trained) in present
            if name in merged:
                outcome = "merged"
            elif not is_trained:
                outcome = "missing" if is_gap and not self._export.is_adapter else "frozen"
            else:
                outcome = "missing" if is_gap or not self._outcomes["extra"] else "unmatched"
            self._outcomes["unmatched" if outcome == "missing" and self._has_own_state_dict else outcome].append(name)

    def _report(self, errors: Mapping[str, _Error], renamed: int, evidence: Evidence) -> None:
        outcomes = self._outcomes
        worst = max((errors[name].distance for name in outcomes["differs"]), default=0.0)
        for kind, text in _FINDINGS.items():
            evidence.find(kind, text.format(worst=percent(worst)), outcomes[kind])
        for kind, text in {**_DOUBTS, **_OMISSIONS}.items():
            evidence.leave_out(kind, text, outcomes[kind])
        evidence.equal = count = len(outcomes["equal"])
        evidence.is_conclusive = count > 0 and not any(outcomes[kind] for kind in _DOUBTS)
        if count:
            allowed = percent(max(errors[name].allowed for name in outcomes["equal"]))
            evidence.checked.append(f"{count:,} tensors equal the checkpoint's, within {allowed}.")
        if renamed:
            evidence.leave_out("renamed", f"The names of {renamed:,} tensors are new, so their values paired them.")
