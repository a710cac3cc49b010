"""A loss counts as already averaged over its window only if Trainer is known to have divided it."""

import copy
import functools
from types import SimpleNamespace

import pytest
from helpers import on_ranks

from ds_gradfix.patches import double_division
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.plugin import AUDITED
from ds_gradfix.verify.scenarios.frameworks import with_own_step

STEPS = LABELS = 4  # They are equal, as with one label in each micro-batch.


def over_labels(terms, reduction="sum"):
    labels = torch.zeros(len(terms), dtype=torch.long)
    return torch.nn.functional.nll_loss(terms[:, None].float(), labels, reduction=reduction)


def by_label(terms):
    return over_labels(terms, "none")


def offloaded(terms, count):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], list.pop):
        return over_labels(terms) / count


def hooked(terms, count):
    (loss := over_labels(terms) / count).register_hook(lambda gradient: gradient * STEPS)
    return loss


AVERAGED = {
    "by Trainer's count": lambda terms, count: (over_labels(terms) / count).double(),
    "in place": lambda terms, count: (over_labels(terms) + 0).div_(count),
    "each label by it": lambda terms, count: (by_label(terms) / count).sum(),
    "masked": lambda terms, count: (by_label(terms) * (terms > 2)).sum() / count,
    "times the ranks that it spans": lambda terms, count: over_labels(terms) / count * 2,
}
LEFT_ALONE = {
    "by an equal number": lambda terms, count: over_labels(terms) / LABELS,
    "by an equal tensor": lambda terms, count: over_labels(terms) / count.clone(),
    "with a weighted term": lambda terms, count: over_labels(terms, "mean") + 0.25 * terms.square().mean(),
    "made up for": lambda terms, count: over_labels(terms) / count * STEPS,
    "made up for beforehand": lambda terms, count: STEPS * over_labels(terms) / count,
    "made up for, and weighted": lambda terms, count: (0.25 * (over_labels(terms) / count) + terms.mean()) * STEPS,
    "made up for ahead of a mask": lambda terms, count: (by_label(terms) * STEPS * (terms > 2)).sum() / count,
    "made up for ahead of an index": lambda terms, count: (by_label(terms) * STEPS)[terms > 2].sum() / count,
    "made up for under a minus": lambda terms, count: -(terms.sum() * STEPS) / count,
    "made up for by a hook": hooked,
    "with a weight in the numerator": lambda terms, count: 1e-4 * over_labels(terms) / count,
    "beside a mean over the labels": lambda terms, count: over_labels(terms, "mean") + terms.sum() / count,
    "beside any other term": lambda terms, count: terms.square().mean() + over_labels(terms) / count,
    "a temperature": lambda terms, count: (terms / count).softmax(0)[0],
    "a quotient": lambda terms, count: count / terms.mean(),
    "with offloaded activations": offloaded,
}
LOSSES = {name: (name in AVERAGED, make) for name, make in {**AVERAGED, **LEFT_ALONE}.items()}


def is_averaged(loss, count):
    loop = SimpleNamespace(label_count_tensor=count, label_count_version=0, ranks_in_label_count=2)
    return double_division._is_divided_by_labels(loss, loop) and not double_division._may_be_made_up_for(loss, loop)


def hide_hooks():
    """Makes torch look like an older version. Call it only in a fresh rank."""
    if hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        del torch._C._autograd.SavedTensor.unpack_hook


@pytest.mark.parametrize("prepare", [lambda: None, hide_hooks], ids=["installed torch", "hooks hidden"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_loss_is_read_and_keeps_the_bits_of_its_gradient(prepare, dtype):
    def differentiate(make, readings):
        inputs, count = torch.linspace(0.1, 0.9, 5).to(getattr(torch, dtype)).requires_grad_(), torch.tensor(LABELS)
        loss = make(inputs.exp(), count)
        verdicts = [is_averaged(loss, count) for _ in range(readings)]
        loss.backward()
        return verdicts, inputs.grad.tolist()

    def work():
        prepare()
        return {name: (differentiate(make, 2), differentiate(make, 0)[1]) for name, (_, make) in LOSSES.items()}

    for name, ((verdicts, gradient), unread) in on_ranks(work, ranks=1).items():
        assert verdicts == [LOSSES[name][0]] * 2 and gradient == unread, name


def test_a_divisor_that_is_changed_in_place_still_stops_the_backward():
    def work():
        hide_hooks()
        count = torch.tensor(LABELS)
        loss = over_labels(torch.ones(STEPS, requires_grad=True)) / count
        assert is_averaged(loss, count)
        count += 1
        with pytest.raises(RuntimeError, match="changed in place"):
            loss.backward()

    on_ranks(work, ranks=1)


def test_compiled_code_counts_only_if_it_is_a_librarys_model_and_uses_the_count():
    def work():
        count, models = torch.tensor(7), (lambda terms, count: terms.sum() / count, lambda terms, count: terms.mean())
        losses = (torch.compile(each, backend="aot_eager")(torch.ones(3, requires_grad=True), count) for each in models)
        verdicts = []
        for loss in losses:
            verdicts.append(is_averaged(loss, count))  # So far it counts as the script's function.
            loss.grad_fn.metadata[double_division._OF_MODEL] = True
            verdicts.append(is_averaged(loss, count))
        return verdicts

    assert on_ranks(work, ranks=1) == [False, True, False, False]


def with_weighted_term(base):
    class Own(base):
        def training_step(self, model, inputs, *count):
            output = model(**self._prepare_inputs(inputs))
            self.accelerator.backward(loss := output.loss + output.logits.square().mean() / 3)
            return loss.detach()

    return Own


def with_a_mean_of_its_own(base):
    class Own(base):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.model_accepts_loss_kwargs = False

    return Own


def with_a_count_for_each_micro_batch(base):
    class Own(with_own_step(base)):
        def get_batch_samples(self, *args, **kwargs):
            batches, count = super().get_batch_samples(*args, **kwargs)
            return batches, count and count / len(batches)

    return Own


def with_a_remedy_inside(place):
    """The model is a library's, but the script has given it a loss that makes up for DeepSpeed's division."""

    def loss_of(logits, labels, num_items_in_batch=None, **others):
        picked = logits[:, :-1].float().log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))
        return -(picked.sum() * STEPS) / (labels.numel() if num_items_in_batch is None else num_items_in_batch)

    def subclass(base):
        class Own(with_own_step(base)):
            def __init__(self, model, **arguments):
                @functools.wraps(stock := model.forward)
                def forward(input_ids, labels, **others):
                    return {"loss": loss_of(stock(input_ids).logits, labels, **others)}

                own = forward if place == "forward" else loss_of
                if getattr(getattr(type(model), place, None), "fset", True):
                    setattr(model, place, own)
                else:  # Before it had a setter, scripts replaced it in the class.
                    setattr(type(model), place, staticmethod(own))
                super().__init__(model=model, **arguments)

        return Own

    return subclass


UNKNOWN = {
    "a forward that the script has wrapped": FrameworkJob(subclass=with_a_remedy_inside("forward")),
    "a loss function that the script has set": FrameworkJob(subclass=with_a_remedy_inside("loss_function")),
    "a count that the script has made": FrameworkJob(subclass=with_a_count_for_each_micro_batch),
    "a weighted term in a Trainer's own step": FrameworkJob(subclass=with_weighted_term),
    "a loop that divides by hand": FrameworkJob("by_hand"),
}


def job_outcome(job, plugin):
    return trial._on_ranks(job, True, plugin, False)[0].outcome


@pytest.mark.long
@pytest.mark.any_stack
@pytest.mark.parametrize("job", UNKNOWN.values(), ids=UNKNOWN)
def test_a_constant_that_equals_the_count_is_left_alone_and_not_accused(job):
    without, patched = job_outcome(job, {**AUDITED, "disable": ["double-division"]}), job_outcome(job, AUDITED)
    assert (patched.digest, patched.warnings, without.warnings) == (without.digest, [], [])


@pytest.mark.any_stack
@pytest.mark.skipif(
    installed_libraries().meets("transformers<4.48.1"), reason="Trainer does not divide such a loss yet"
)
def test_a_division_by_trainers_own_code_is_not_repeated():
    outcome = trial.run_job(FrameworkJob(subclass=with_a_mean_of_its_own), AUDITED)
    assert (outcome.problems, outcome.warnings) == ([], [])


@pytest.mark.any_stack
@pytest.mark.skipif(installed_libraries().meets("transformers<4.46.2"), reason="the patch does not act")
def test_the_audit_catches_a_repair_that_guesses(monkeypatch):
    monkeypatch.setattr(double_division, "_is_divided_by_labels", lambda loss, training_loop: True)
    (warning,) = job_outcome(FrameworkJob(subclass=with_weighted_term), {"disable": "audit-stop"}).warnings
    assert "Audit of step 1: the gradient is off" in warning and "the accumulation count" in warning


def with_patches_in_mid_run(base):
    class Patching(base):
        weight, seen = 1.0, ()

        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * self.weight

        def log(self, *args, **kwargs):
            """After the first step, it patches its class. After the second, it asks a copy of itself."""
            if self.state.global_step == 1:
                Patching.compute_loss = lambda *args, old=Patching.compute_loss, **kwargs: old(*args, **kwargs) / 2
            (other := copy.copy(self)).weight = 0.0
            row = {key: value[None] for key, value in self.train_dataset[0].items()}
            assert other.compute_loss(self.model, row) == 0
            super().log(*args, **kwargs)

    return Patching


@pytest.mark.any_stack
def test_a_trainer_can_be_patched_and_copied_while_it_trains():
    job = FrameworkJob(subclass=with_patches_in_mid_run, accumulation=1, micro_batches=3)
    assert job_outcome(job, {}).digest == job_outcome(job, None).digest


@pytest.mark.any_stack
@pytest.mark.skipif(installed_libraries().meets("transformers<4.51"), reason="there is no Qwen3-MoE yet")
@pytest.mark.parametrize("stage", [2, 3])
def test_a_routers_loss_beside_the_averaged_one_is_no_obstacle(stage):
    def with_router_loss(base):
        class Own(with_own_step(base)):
            def __init__(self, model, **arguments):
                model.config.output_router_logits = True
                super().__init__(model=model, **arguments)

        return Own

    outcome = trial.run_job(FrameworkJob(stage=stage, moe=True, subclass=with_router_loss, micro_batches=3), AUDITED)
    assert (outcome.problems, outcome.warnings) == ([], []) and outcome.acted["double-division"] == 3
