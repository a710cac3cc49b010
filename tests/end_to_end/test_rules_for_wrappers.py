"""Rules 6 and 7: the script's exceptions, and whatever DeepSpeed does not hold, pass through our wrappers."""

import ast
import functools
import signal
from dataclasses import replace

import pytest
from helpers import build, on_ranks, train
from maintenance.results import CONTROLS
from rules import add_callback, everything_on
from sources import modules_outside, nodes_of

import ds_gradfix
from ds_gradfix.runtime import lifecycle
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay.case import Case

# Rule 6.


class Preempted(TimeoutError):
    """It is an OSError too."""


def plain_handler(number, frame):
    del number, frame
    raise Preempted


def handler_that_uninstalls_itself(*arguments):
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    raise Preempted


@pytest.mark.long
@pytest.mark.parametrize("handler", [plain_handler, handler_that_uninstalls_itself, functools.partial(plain_handler)])
@pytest.mark.parametrize("family", ["plain", "zero2"])
def test_an_exception_from_a_signal_handler_reaches_the_script_from_every_hook_point(family, handler):
    reached, armed = {}, []

    def interrupt(callback, name, call):
        reached[name] = None
        if armed == [name]:
            armed.clear()
            callback.run_local(signal.raise_signal, signal.SIGUSR2)
        return call.proceed()

    def tour():
        trainee = train(replace(CONTROLS[family], ranks=1, steps=1))
        trainee.engine.save_checkpoint(str(scratch_folder()))
        trainee.engine.load_checkpoint(str(scratch_folder()))

    def work():
        add_callback(interrupt, inner=True)
        ds_gradfix.apply(**everything_on())
        tour()
        for name in list(reached):
            signal.signal(signal.SIGUSR2, handler)
            armed.append(name)
            with pytest.raises(Preempted):
                tour()
        return len(reached)

    assert on_ranks(work, ranks=1) >= 8


BROAD = {"BaseException", "Exception", "OSError", "RuntimeError", "ValueError", "TimeoutError", "UNREADABLE"}
# The commands are no part of a script, and an import that is under way must not fail.
OUTSIDE_A_RUN = ("cli", "configs", "verify", "runtime/lifecycle", "journal/reader", "journal/records", "journal/plot")
OUTSIDE_A_RUN += ("folders", "utils/stored_tensors")
RERAISING = ("reraise_if_from_script(", "self.turn_off(")  # The second begins with the first.


def swallows(node):
    def is_broad(kinds):
        return kinds is None or any(getattr(each, "id", None) in BROAD for each in ast.walk(kinds))

    if isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", None)) == "suppress":
        return any(map(is_broad, node.args))
    if not (isinstance(node, ast.ExceptHandler) and is_broad(node.type)):
        return False
    raises_again = isinstance(node.body[-1], ast.Raise) and node.body[-1].exc is None
    return not (raises_again or ast.unparse(node.body[0]).startswith(RERAISING))


def test_no_handler_of_ours_can_swallow_the_scripts_exception():
    nodes = nodes_of(modules_outside(*OUTSIDE_A_RUN))
    assert [f"{module}.py:{node.lineno}" for module, node in nodes if swallows(node)] == []


# Rule 7. The wrappers on the last three only log, or are for one class of their library.
INTEGRATED = ("accelerate", "transformers", "lightning", "pytorch_lightning", "fairscale")


def without_deepspeed(job, plugin):
    """Trains under DDP. Returns the weights, the operators that ran, and the libraries that the plugin wraps."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from ds_gradfix.verify.frameworks import loops, workload

    operators = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(str(operator))
            return operator(*args, **kwargs or {})

    switch_plugin(plugin)
    model = workload.language_model(job) if job.loop == "trainer" else workload.Bigrams()
    with Recording():
        loops.train(job, None, model)
    made = [each for undo in (lifecycle.current._undo if plugin is not None else ()) for each in undo._made]
    libraries = {getattr(owner, "__module__", getattr(owner, "__name__", "")).partition(".")[0] for owner, *_ in made}
    return [param.tolist() for param in model.parameters()], operators, libraries


@pytest.mark.any_stack
@pytest.mark.parametrize("loop", ["trainer", "accumulate"])
def test_a_run_without_deepspeed_passes_through_every_wrapper_untouched(loop):
    job = FrameworkJob(loop, clip=0.1, micro_batches=6)
    trial.prepare_cpu()
    trial.import_libraries(job)
    (*stock, _), (*patched, libraries) = (on_ranks(without_deepspeed, job, plugin) for plugin in (None, {}))
    assert patched == stock
    # A wrapper on a further library, and above all on torch, needs a run of its own here.
    assert {"deepspeed", "accelerate"} <= libraries <= {"deepspeed", "torch", "safetensors", "peft", *INTEGRATED}


def save_beside_a_zero3_engine(plugin):
    """Returns the bytes of each file that a model without DeepSpeed writes."""
    import safetensors.torch

    from ds_gradfix.verify.frameworks import workload

    switch_plugin(plugin)
    engine, folder = build(Case(3, ranks=1)).engine, scratch_folder()
    model = workload.language_model(FrameworkJob(lora=True))
    state_dict = {**model.state_dict(), "unused": torch.empty(0)}
    model.save_pretrained(folder / "adapter")
    model.unload().save_pretrained(folder / "model")
    torch.save(state_dict, folder / "model.bin")
    safetensors.torch.save_file(state_dict, folder / "model.safetensors")
    assert engine.zero_optimization_stage() == 3
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*model.*")}


def test_a_save_of_weights_that_deepspeed_does_not_hold_passes_through():
    trial.prepare_cpu()
    trial.import_libraries(FrameworkJob(lora=True))
    stock, patched = (on_ranks(save_beside_a_zero3_engine, plugin, ranks=1) for plugin in (None, {}))
    assert len(stock) == 4 and patched == stock


def test_a_checkpoint_of_weights_that_deepspeed_does_not_hold_passes_through():
    def work(plugin):
        from torch.utils import checkpoint

        stock = checkpoint._recomputation_hook.__init__
        switch_plugin(plugin)
        torch.manual_seed(0)
        frozen, inputs = torch.nn.LayerNorm(4).requires_grad_(False), torch.randn(2, 4, requires_grad=True)
        with torch.profiler.profile() as profile:
            checkpoint.checkpoint(frozen, inputs, use_reentrant=False).pow(3).sum().backward()
        operators = [event.name for event in profile.events() if event.name.startswith("aten::")]
        return checkpoint._recomputation_hook.__init__ is not stock, inputs.grad.tolist(), operators

    stock, patched = (on_ranks(work, plugin, ranks=1) for plugin in (None, {"enable": ["frozen-recompute"]}))
    assert (stock[0], patched[0]) == (False, True) and patched[1:] == stock[1:]


def test_torchs_zero_grad_passes_through_for_any_other_model():
    def work():
        ds_gradfix.apply()
        stock = torch.nn.Module.zero_grad
        build(Case(2))
        other = torch.nn.Linear(1, 1)
        other.weight.grad, other.bias.grad = torch.ones(1, 1), torch.ones(1)
        torch.optim.SGD([other.bias], 1).zero_grad(set_to_none=False)
        cleared = other.bias.grad.tolist()
        other.zero_grad()
        is_wrapped = torch.nn.Module.zero_grad is not stock
        ds_gradfix.unapply()
        return is_wrapped, torch.nn.Module.zero_grad is stock, cleared, other.weight.grad

    assert on_ranks(work) == (True, True, [0.0], None)
