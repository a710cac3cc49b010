"""Draws a journal's norms, and a heat map of its layers. It keeps a bounded number of points, however long the run."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import GradfixError
from ..step.layers import blocks_of
from ..terminal import inert
from .format import Record

_MOST_POINTS, _MOST_COLUMNS, _MOST_MARKS = 2000, 400, 500
MAX_JOBS, MAX_BLOCKS = 16, 256
_LABEL_LENGTH = 100
_SMALLEST = 1e-100  # A logarithmic axis overflows near the ends of a float's range.
_DECADES = 1.5  # The colours end this far on either side of a layer's median.


class _Bin(NamedTuple):
    step: int
    values: dict[str, float]  # Each is the largest in the bin, so that no spike is lost.


class _Series:
    """Keeps at most `most` bins, by merging neighbours whenever it is full."""

    def __init__(self, most: int) -> None:
        self.bins: list[_Bin] = []
        self._most, self._width, self._in_last = most, 1, 0

    def add(self, step: int, values: dict[str, float]) -> None:
        if self._in_last % self._width:
            self.bins[-1] = _merged(self.bins[-1], _Bin(step, values))
        else:
            if len(self.bins) == self._most:
                self.bins = [_merged(*pair) for pair in zip(self.bins[::2], self.bins[1::2])]
                self._width *= 2
            self.bins.append(_Bin(step, values))
            self._in_last = 0
        self._in_last += 1


def _merged(one: _Bin, other: _Bin) -> _Bin:
    return _Bin(one.step, {**one.values, **{k: max(v, one.values.get(k, v)) for k, v in other.values.items()}})


class Picture:
    def __init__(self, title: str) -> None:
        self._title, self._norms, self._layers = title, _Series(_MOST_POINTS), _Series(_MOST_COLUMNS)
        self._skips: list[int] = []
        self._blocks: dict[str, str] = {}
        self._all_blocks: set[str] = set()

    def add(self, record: Record) -> None:
        if record["type"] == "step":
            norms = {"before clipping": record["grad_norm_pre_clip"], "applied": record["grad_norm_post_clip"]}
            if record["skip_reason"] is not None:
                del norms["applied"]
                if len(self._skips) < _MOST_MARKS:
                    self._skips.append(record["step"])
            shown = {key: max(float(norm), _SMALLEST) for key, norm in norms.items() if norm and norm > 0}
            self._norms.add(record["step"], shown)
        elif record["type"] == "layers":
            self._add_layers(record)

    def _add_layers(self, record: Record) -> None:
        if record["norms"].keys() != self._blocks.keys():
            self._blocks = blocks_of(record["norms"])
            self._all_blocks.update(self._blocks.values())
            if len(self._all_blocks) > MAX_BLOCKS:
                raise GradfixError(f"The journal has more than {MAX_BLOCKS} blocks of layers, the limit of --plot.")
        norms: dict[str, float] = {}
        for name, (gradient, _, _) in record["norms"].items():
            block = self._blocks[name]
            norms[block] = math.hypot(norms.get(block, 0.0), math.inf if gradient is None else gradient)
        self._layers.add(record["step"], norms)

    def draw(self, figure: Any) -> None:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 3 if self._layers.bins else 0.3))
        top.set_title(_label(self._title), parse_math=False, loc="left")
        for key, colour in (("before clipping", "tab:blue"), ("applied", "tab:orange")):
            points = [(each.step, each.values[key]) for each in self._norms.bins if key in each.values]
            top.plot([x for x, _ in points], [y for _, y in points], label=key, color=colour, linewidth=1)
        if self._skips:
            marks = {"transform": top.get_xaxis_transform(), "color": "tab:red", "marker": "v", "linestyle": ""}
            top.plot(self._skips, [0.97] * len(self._skips), label="skipped", **marks)
        top.set(yscale="log" if any(each.values for each in self._norms.bins) else "linear", ylabel="gradient norm")
        top.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        bottom.set_xlabel("step")
        if self._layers.bins:
            self._draw_layers(figure, bottom)
        else:
            bottom.set_yticks([])
            hint = "For a map of the layers, set layer_norms_every."
            bottom.text(0.5, 0.5, hint, ha="center", va="center", transform=bottom.transAxes)

    def _draw_layers(self, figure: Any, axes: Any) -> None:
        bins = self._layers.bins
        blocks = list(dict.fromkeys(block for each in bins for block in each.values))
        rows = [_decades_from_median([each.values.get(block, 0.0) for each in bins]) for block in blocks]
        steps = [each.step for each in bins]
        half = (steps[-1] - steps[0]) / max(len(steps) - 1, 1) / 2 or 0.5
        edges = [steps[0] - half, *((one + other) / 2 for one, other in zip(steps, steps[1:])), steps[-1] + half]
        mesh = axes.pcolormesh(edges, range(len(blocks) + 1), rows, cmap="RdBu_r", vmin=-_DECADES, vmax=_DECADES)
        axes.set_facecolor("0.6")  # This shows where a gradient is 0 or not finite.
        labels = list(map(_label, blocks))
        axes.set_yticks([index + 0.5 for index in range(len(blocks))], labels, fontsize=8, parse_math=False)
        axes.invert_yaxis()
        bar = figure.colorbar(mesh, ax=axes, label="gradient norm, over that layer's median", ticks=[-1, 0, 1])
        bar.set_ticklabels(["0.1", "1", "10"])


def passing(records: Iterable[tuple[int, Record]], pictures: Sequence[Picture]) -> Iterator[tuple[int, Record]]:
    """Adds each record to the picture of its job, and passes it on."""
    for job, record in records:
        pictures[job - 1].add(record)
        yield job, record


def _label(text: str) -> str:
    return inert(text)[:_LABEL_LENGTH]


def _decades_from_median(norms: list[float]) -> list[float]:
    usual = statistics.median([norm for norm in norms if 0 < norm < math.inf] or [1.0])
    return [math.log10(norm) - math.log10(usual) if 0 < norm < math.inf else math.nan for norm in norms]


def new_figure(jobs: int) -> Any:
    if jobs > MAX_JOBS:
        raise GradfixError(f"There are {jobs:,} jobs, and the limit of --plot is {MAX_JOBS}. Name the file of one.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise GradfixError("--plot needs matplotlib. Install that, or ds_gradfix[plot].") from None
    return Figure(figsize=(11, 7 * jobs), layout="constrained")


def save(figure: Any, pictures: list[Picture], path: str) -> None:
    for picture, part in zip(pictures, figure.subfigures(len(pictures), squeeze=False).flat):
        picture.draw(part)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError, RuntimeError) as error:  # A format that needs LaTeX raises the last.
        raise GradfixError(f"Could not write {path} ({getattr(error, 'strerror', None) or error}).") from None
