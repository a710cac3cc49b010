"""Fits the optimizer state of a checkpoint that stock has trained to gradients that a repair makes larger."""

from __future__ import annotations

from .. import messages
from ..compat import parallel
from ..compat.hooks import Call
from ..compat.hooks.calls import Backward
from ..compat.optimizers.adapter import OptimizerAdapter
from ..utils.introspection import algorithm_of, decouples_decay
from ..utils.lazy import torch
from ..utils.tensors import sum_of_squares

# Each of these entries of torch's and DeepSpeed's optimizers grows with this power of the gradient.
_POWERS = {"exp_avg": 1, "momentum_buffer": 1, "exp_inf": 1, "exp_avg_sq": 2, "max_exp_avg_sq": 2, "sum": 2}
_NEGLIGIBLE = 1.01
_NO_FACTOR = (
    "This checkpoint was trained on gradients that were too small, and the state of {} cannot be fitted to the "
    "repaired ones. The next steps would be too large. Load it with load_optimizer_states=False, or warm up."
)


class _Division:
    is_spared = False  # This rank has kept DeepSpeed from dividing a loss.


class _NeedsRescaling(dict[int, bool]):
    """Holds the verdict for each step's number, since one step may have several inner steps."""


def squared_norms(adapter: OptimizerAdapter) -> tuple[float, float]:
    """At an inner step, returns the gradient's squared norm and the one that Adam's state expects, or else zeros."""
    now = then = sum_of_squares([])
    steps = adapter.engine.steps_applied
    for optimizer, group, master in adapter.stepped_masters():
        squares = optimizer.state.get(master, {}).get("exp_avg_sq")
        if squares is not None and master.grad is not None and steps:
            now = now + sum_of_squares([master.grad])
            bias_correction = 1 - float(group.get("betas", (0, 0))[1]) ** steps
            then = then + squares.sum(dtype=torch.float32).to(then) / bias_correction
    own = torch.stack([now, then]).cpu()
    total_now, total_then = parallel.reduce_over_replicas(adapter.engine, own, "SUM").tolist()
    return total_now, total_then


def _fits_already(adapter: OptimizerAdapter, factor: float) -> bool:
    """A checkpoint can lose our files. Its gradients were of today's size if Adam's state says so, beyond noise."""
    now, then = squared_norms(adapter)
    return bool(now < then * factor**0.5)


def spare_division(backward: Backward) -> None:
    """Keeps DeepSpeed from dividing a loss that is divided already, and tells fit_to_one_division so."""
    backward.divides = False
    backward.changes_update()
    backward.memory(_Division).is_spared = True


def fit_to_one_division(inner_step: Call, adapter: OptimizerAdapter) -> object:
    """A rank may have had no loss to repair, and all must rescale alike."""
    is_due = adapter.loss_scale_of_stock is not None and adapter.ranks_are_together
    if is_due and parallel.on_any_rank(adapter.engine, inner_step.memory(_Division).is_spared):
        rescale(inner_step, adapter, adapter.engine.accumulation_steps)
    return inner_step.proceed()


def rescale(inner_step: Call, adapter: OptimizerAdapter, factor: float) -> None:
    """Call it at each inner step of the first update. Stock's gradients were too small by `factor`, before clipping.

    The steps then go on at the size that they had. Whether stock's gradients were clipped is judged by this step's.
    """
    step, inner = adapter.step, adapter.inner
    if norm := step.norms()[0]:
        factor *= step.clip_factor(norm) / step.clip_factor(norm / factor)
    states = [(group, optimizer.state.get(master, {})) for optimizer, group, master in adapter.stepped_masters()]
    entries = [(key, it) for _, state in states for key, it in state.items() if torch.is_tensor(it) and it.ndim]
    entries = [(key, it) for key, it in entries if key != "step"]
    verdicts = inner_step.memory(_NeedsRescaling)
    is_first = step.number not in verdicts
    if is_first:
        verdicts[step.number] = factor > _NEGLIGIBLE and not _fits_already(adapter, factor)
    if not (entries and verdicts[step.number]):
        return
    adds_decay_to_gradient = "adam" in algorithm_of(inner) and not decouples_decay(inner)
    has_decay_in_state = adds_decay_to_gradient and any(group.get("weight_decay") for group, _ in states)
    if has_decay_in_state or any(key not in _POWERS for key, _ in entries):
        adapter.engine.stop_or_warn("stock-checkpoint", _NO_FACTOR.format(type(inner).__name__), inner_step.settings)
        adapter.engine.raise_if_stopped()
        adapter.loss_scale_of_stock = None
        return
    for key, values in entries:
        for _ in range(_POWERS[key]):
            values.mul_(factor)
    inner_step.acted()
    if is_first:
        text = f"The checkpoint was trained on gradients that were {factor:.3g} times too small."
        messages.info(adapter.engine.signed(f"{text} Its optimizer state is rescaled to fit the repaired ones."))
