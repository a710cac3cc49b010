"""Runs a skipped step again, on each rank by itself, to tell bad data from a bad device."""

from __future__ import annotations

import math
import socket
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..compat import parallel
from ..compat.model_call import call_model
from ..interrupts import reraise_if_from_script
from ..step import Incident
from ..utils.graph import functions_and_leaves
from ..utils.lazy import accelerator, torch
from ..utils.tensors import as_floats
from ..utils.types import Tensor
from .base import Callback, FailedElsewhere
from .forwards import Input, KeptForward, StepForwards, mapped, setup_of, trained_outputs, values_of
from .incident import Account, Fault, Kind, judge
from .model_state import has_scripts_code
from .nan_trace import FirstBadPlace
from .sandbox import Declined, Sandbox
from .stand_ins import Gatherer, is_scripts, stand_in

_SAME = 1e-3  # An output has come out the same if its largest value is within this share.


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    return all(bool(each.isfinite().all()) for each in tensors)


def _has_compiled() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and utils.counters["stats"]["unique_graphs"] > 0


class SecondRun:
    """Every rank makes one for the same step, and calls `explain` within the callback's `run_collective`.

    The model runs in a sandbox, with stand-ins for its weights, so neither DeepSpeed nor the patches take part.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback, self._engine = callback, callback.adapter.engine
        self._recorder = callback.sibling(StepForwards)
        self._kept, self._gatherer = self._recorder.finished, Gatherer(callback)
        self._account = Account(parallel.own_rank(), socket.gethostname())
        # In these micro-batches, this rank's own gradient was bad.
        self._suspects = {number for number, peak in self._kept.gradient_peaks.items() if not _are_finite([peak])}

    def explain(self, step: int, losses: Mapping[int, Sequence[float]]) -> Incident:
        """Takes each rank's losses, and returns the same incident on every rank."""
        own, kept, exchange = self._account, self._kept, self._callback.exchange
        forwards, suspects = kept.used_forwards(), self._suspects
        own.has_other_inputs = kept.has_varied or self._recorder.model_state.has_changed()
        bad = {rank: [n for n, loss in enumerate(it, 1) if not math.isfinite(loss)] for rank, it in losses.items()}
        everyones = dict(exchange(parallel.gather_everywhere, (own.rank, suspects)))
        if has_suspects := any(everyones.values()):  # A batch whose labels are all masked has a NaN that does no harm.
            bad = {rank: [number for number in it if number in everyones[rank]] for rank, it in bad.items()}
        has_bad_loss, is_bad = any(bad.values()), bool(bad[own.rank])
        if has_bad_loss:  # A healthy rank runs that micro-batch too, to show that a second run computes the same.
            chosen = (bad[own.rank] or min(filter(None, bad.values())))[0]
            forwards = [each for each in forwards if each[0] == chosen]
        if any(forward.setup != setup_of(self._engine.model) for _, forward in forwards):
            own.failure, forwards = "the model's mode or its forward has been changed since", []
        elif kept.gap or not forwards:
            own.failure = kept.gap or "no forward was recorded, as when the script bypasses or compiles the engine"
        own.doubt = self._doubt(has_bad_loss)
        for number, forward in sorted(forwards, key=lambda each: each[0] not in suspects):
            if not own.faults or number == own.faults[0].micro_batch:
                own.faults += self._attempt(forward, number, with_backward=not has_bad_loss, loss_is_bad=is_bad)
        if (has_bad_loss and not is_bad) or (has_suspects and not suspects):
            own.faults = []  # Its loss may leave out an output that is NaN, as for padding.
        elif suspects and not (own.faults or has_bad_loss):
            own.faults.append(Fault(Kind.GONE_FROM_BACKWARD, own.rank, min(suspects)))
        self._gatherer.serve()
        accounts = exchange(parallel.gather_everywhere, own)
        first = min((fault for each in accounts for fault in each.faults), default=None)
        if first is not None and first.kind in (Kind.FORWARD, Kind.BACKWARD) and len(accounts) > 1:
            return judge(step, first, accounts, self._ask_peers(first))
        return judge(step, first, accounts, peers=[])

    def _doubt(self, has_bad_loss: bool) -> str:
        """Says what the second run leaves out. A fault that it does not meet may lie there."""
        kept, model = self._kept, self._engine.model
        if _has_compiled():
            return "the second run is not compiled, and the first may have been"
        if has_bad_loss:  # The rest concerns the backward, which comes after the fault.
            return ""
        if kept.is_partial or not kept.backwards:
            return "the backward does not go through engine.backward() and the model's outputs alone"
        if any(is_scripts(hook) for each in model.parameters() for hook in (each._backward_hooks or {}).values()):
            return "the script's hooks on the weights' gradients are not run again"
        if kept.has_late_hooks and has_scripts_code(model):
            return "a hook that the script makes after the forward is not run again"
        return ""

    def _ask_peers(self, fault: Fault) -> list[Account]:
        """Has every other rank run the forward that has the fault."""
        exchange, sent = self._callback.exchange, None
        self._account = own = Account(self._account.rank, self._account.host)
        if own.rank == fault.rank:
            kept = self._kept.forwards[fault.forward]
            outputs = [replace(it, **mapped(vars(it), _to_host)) for it in kept.outputs]
            sent = replace(kept, inputs=mapped(kept.inputs, _to_host), setup=None, outputs=outputs)
        forward = exchange(parallel.from_rank, sent, fault.rank)
        if forward is not None and own.rank != fault.rank:
            own.faults = self._attempt(forward, fault.micro_batch, fault.kind is Kind.BACKWARD, loss_is_bad=False)
        self._gatherer.serve()
        return [each for each in exchange(parallel.gather_everywhere, own) if each.rank != fault.rank]

    def _attempt(self, forward: KeptForward, number: int, with_backward: bool, loss_is_bad: bool) -> list[Fault]:
        own, sandbox = self._account, Sandbox()
        try:
            with forward.state.restored(), warnings.catch_warnings(), torch.inference_mode(False), sandbox:
                warnings.simplefilter("ignore")  # The first run has given them.
                if _has_compiled():
                    if not hasattr(torch.compiler, "set_stance"):
                        raise Declined("before torch 2.6, compiled code cannot be run uncompiled")
                    sandbox.enter_context(torch.compiler.set_stance("force_eager"))
                kind, trace = self._run(forward, sandbox, with_backward, loss_is_bad)
        except Exception as error:
            reraise_if_from_script(error)
            if isinstance(error, FailedElsewhere):
                raise
            # An error's text may quote the data.
            own.failure = str(error) if isinstance(error, Declined) else f"the second run raised {type(error).__name__}"
            return []
        own.has_state |= sandbox.has_changed
        if with_backward and sandbox.has_read_watched:
            own.doubt = own.doubt or "the model reaches a weight past its module, where no gradient is followed"
        index = next((index for index, each in enumerate(self._kept.forwards) if each is forward), 0)
        is_gone_from_backward = kind is None and number in self._suspects
        if kind is Kind.GONE_FROM_FORWARD or is_gone_from_backward:
            is_followed = index < len(self._kept.forwards) - 1
            own.has_state |= is_followed and kind is Kind.GONE_FROM_FORWARD
            own.has_other_inputs |= is_followed and has_scripts_code(self._engine.model)
            # A script that runs one batch twice has changed something in between, as adversarial training does.
            own.has_other_inputs |= any(it is not forward and it.has_inputs_of(forward) for it in self._kept.forwards)
        return [] if kind is None else [Fault(kind, own.rank, number, index, *trace.found())]

    def _run(
        self, forward: KeptForward, sandbox: Sandbox, with_backward: bool, loss_is_bad: bool
    ) -> tuple[Kind | None, FirstBadPlace]:
        own, model = self._account, self._engine.model
        with torch.enable_grad(), sandbox.guard():
            inputs = mapped(forward.inputs, lambda it: it.fresh() if isinstance(it, Input) else it)
        sandbox.know(mapped(forward.inputs, values_of))
        trace = FirstBadPlace(model, inputs)
        stand_in(model, sandbox, self._gatherer, trace)
        trace.attach()
        trace.enter(inputs)
        with torch.enable_grad(), sandbox.guard():
            outputs = trained_outputs(call_model(self._engine, *inputs))
        own.has_other_inputs |= sandbox.has_read_unknown or sandbox.has_generator
        if [each.shape for each in outputs] != [each.shape for each in forward.outputs] or not outputs:
            raise Declined("the model's outputs are not the same plain tensors in both runs")
        pairs = list(zip(outputs, forward.outputs))
        used = [(now, then) for now, then in pairs if then.gradient is not None] or pairs
        peaks = [as_floats([now.detach().amax(), then.peak]) for now, then in used]
        if any(not math.isfinite(now) and not math.isfinite(then) for now, then in peaks):
            return Kind.FORWARD, trace
        if not all(math.isfinite(then) for _, then in peaks):
            return Kind.GONE_FROM_FORWARD, trace
        if all(math.isclose(now, then, rel_tol=_SAME) for now, then in peaks):
            own.matches += 1
        else:
            own.doubt = own.doubt or "the model computes other values in a second run"
        gradients = [then.gradient for _, then in used if then.gradient is not None]
        if with_backward and [each.shape for each in gradients] != [now.shape for now, _ in used]:
            own.doubt = own.doubt or "the gradient of the model's outputs was too large to keep"
        elif with_backward:
            # An output that feeds another also has the gradient that comes through that one, with any NaN in it.
            sound = [(now, gradient) for (now, _), gradient in zip(used, gradients) if _are_finite([gradient])]
            self._backward([now for now, _ in sound], [gradient for _, gradient in sound], sandbox)
        if trace.has_bad_gradient:
            return Kind.BACKWARD, trace
        if loss_is_bad or (with_backward and not _are_finite(gradients)):
            return Kind.LOSS, trace.of_loss(gradients)
        return None, trace

    def _backward(self, outputs: list[Tensor], gradients: list[Tensor], sandbox: Sandbox) -> None:
        if not outputs:
            return
        leaves = (leaf for each in outputs if each.grad_fn for leaf in functions_and_leaves(each.grad_fn)[1])
        if not all(map(sandbox.has_made, leaves)):
            raise Declined("the model uses a tensor that trains and is no weight of its own")
        gradients = [gradient.to(output.device) for output, gradient in zip(outputs, gradients)]
        with torch.autocast(accelerator().device_name(), enabled=False), sandbox.guard():
            torch.autograd.backward(outputs, gradients)


def _to_host(value: object) -> object:
    if isinstance(value, Input):
        return replace(value, values=value.values.cpu())
    return value.cpu() if isinstance(value, torch.Tensor) else value
