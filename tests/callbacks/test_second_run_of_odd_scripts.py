"""Scripts in which the model depends on more than its inputs. A bad sample is never blamed on the device."""

import gc
import math
from types import SimpleNamespace

from helpers import on_ranks

import ds_gradfix
from ds_gradfix.callbacks.forwards import KeptForward
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case


def model_of(compute, **attributes):
    class Model(torch.nn.Module):
        calls = 0
        forward = compute

        def load_checkpoint(self):
            """The name of one of DeepSpeed's methods does not make it an engine."""

    torch.manual_seed(0)
    model = Model()
    model.first, model.last = torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8)
    vars(model).update(attributes)
    return model


def plain(model, inputs):
    return model.last(model.first(inputs))


def norm(hidden):
    """Its gradient is NaN for a row of zeros."""
    return hidden.square().sum(-1, keepdim=True).sqrt()


def loss_of(engine, inputs, is_bad):
    outputs = engine(inputs)
    return sum(each.square().mean() for each in (outputs if isinstance(outputs, tuple) else [outputs]))


def train(model, loss=loss_of, stage=2, poison=0.0, bad_micro_batch=1):
    """Row 2 is poisoned in step 2 of rank 1. Returns the incident and the weights."""
    engine = probe.build(Case(stage=stage, accumulation=2), model, torch.optim.SGD(model.parameters(), 0.01))
    torch.manual_seed(probe.rank())
    for index in range(6):
        inputs, is_bad = torch.randn(4, 8), index == 1 + bad_micro_batch and probe.rank() == 1
        inputs[2] = poison if is_bad else inputs[2]
        engine.backward(loss(engine, inputs, is_bad))
        engine.step()
    return ds_gradfix.last_incident(engine), [each.tolist() for each in model.parameters()]


def test_data_that_goes_past_the_inputs_is_not_blamed_on_the_device():
    def with_count(make, read=lambda labels: labels):
        def loss(engine, inputs, is_bad):
            engine.module.labels = make(0 if is_bad else 4)
            return engine(inputs)

        return dict(model=model_of(lambda it, inputs: plain(it, inputs).square().sum() / read(it.labels)), loss=loss)

    def in_buffer():
        script = with_count(lambda count: (labels.data.fill_(count), labels)[1])
        script["model"].register_buffer("labels", labels := torch.ones(()))
        return script

    def in_outer_variable():
        def loss(engine, inputs, is_bad):
            batch.count = 0 if is_bad else 4
            return engine(inputs)

        batch = SimpleNamespace()
        return dict(model=model_of(lambda it, inputs: plain(it, inputs).square().sum() / batch.count), loss=loss)

    def in_hook_of_library_model():
        def loss(engine, inputs, is_bad):
            counts.append(0 if is_bad else 4)
            return loss_of(engine, inputs, is_bad)

        model, counts = torch.nn.Sequential(torch.nn.Linear(8, 8)), []
        model[0].register_forward_hook(lambda module, inputs, output: output / counts[-1])
        return dict(model=model, loss=loss)

    def frozen_in_turn(engine, inputs, is_bad):
        engine.module.first.requires_grad_(engine.micro_steps % 2 == 0)
        return loss_of(engine, inputs, is_bad)

    def normalising_a_gradient(engine, inputs, is_bad):
        outputs, hidden = engine(inputs)
        hidden.register_hook(lambda gradient: gradient / gradient.norm(dim=-1, keepdim=True))
        return (outputs * inputs).sum()

    def with_features(model, inputs):
        return model.last(hidden := model.first(inputs)), hidden

    def through_norm(model, inputs):
        return model.last(norm(hidden := model.first(inputs)) + hidden)

    def by_parameters(model, inputs):
        hidden = torch.nn.functional.linear(inputs, *model.first.parameters())
        return model.last(hidden + norm(hidden))

    def adversarial(engine, inputs, is_bad):
        weight = engine.module.first.weight
        kept, clean = weight.data.clone(), engine(inputs).square().mean()
        weight.data.mul_(math.nan if is_bad else 1 + 1e-6)
        attacked = engine(inputs).square().mean()
        weight.data.copy_(kept)
        return clean + attacked

    def work():
        ds_gradfix.apply()
        scripts = [
            with_count(int),
            with_count(torch.tensor),
            with_count(lambda count: [count], sum),
            with_count(lambda count: SimpleNamespace(count=count), lambda labels: labels.count),
            in_buffer(),
            in_hook_of_library_model(),
            dict(model=model_of(with_features), loss=normalising_a_gradient, bad_micro_batch=2),
            in_outer_variable(),
            dict(model=model_of(through_norm), loss=frozen_in_turn, stage=0),
            dict(model=model_of(by_parameters)),
            dict(model=model_of(plain), loss=adversarial),
            dict(with_count(int), bad_micro_batch=2),
        ]
        return [train(**script)[0] for script in scripts]

    *gone, there = on_ranks(work)
    assert [each.verdict for each in gone] == ["unknown"] * 11
    assert there.verdict == "repeats" and "suspect the state that the model keeps" in there.text


def test_a_weight_whose_uses_overflow_only_together_is_not_blamed_on_the_device():
    def twice(model, inputs):
        return (model.first(inputs).float() + model.first(inputs).float()).sum() + model.last(0 * inputs).sum()

    def work():
        ds_gradfix.apply()
        case = Case(2, "fp16", config={"fp16": {"enabled": True, "loss_scale": 1}})
        engine = probe.build(case, model := model_of(twice), torch.optim.SGD(model.parameters(), 0.01))
        engine.backward(engine(torch.eye(8)[:1].half() * (40_000 if probe.rank() else 1)))
        engine.step()
        return ds_gradfix.last_incident(engine)

    assert on_ranks(work).verdict == "repeats"


def test_the_sample_is_named_beside_other_outputs_missing_labels_and_evaluations():
    def logits_and_features(model, inputs):
        hidden = model.first(inputs)
        return 2 * model.last(hidden) + norm(hidden), hidden

    def masking(model, inputs, labels):
        return (model.last(model.first(inputs).exp()) - labels.nan_to_num())[~labels.isnan()].square().mean()

    def with_missing_label(engine, inputs, is_bad):
        return engine(inputs, torch.ones(4, 8).index_fill(0, torch.tensor(0), math.nan))

    def with_masked_batch_elsewhere(engine, inputs, is_bad):
        outputs = engine(inputs)
        is_masked = probe.rank() == 0 and engine.micro_steps == 2
        return torch.nn.functional.cross_entropy(outputs[0], torch.full((4,), -100 if is_masked else 1))

    def after_evaluation(engine, inputs, is_bad):
        engine.eval()
        engine(torch.ones(3, 8))
        engine.train()
        return loss_of(engine, inputs, is_bad)

    def work():
        ds_gradfix.apply()
        scripts = [
            dict(model=model_of(logits_and_features)),
            dict(model=model_of(logits_and_features), stage=3),
            dict(model=model_of(logits_and_features), loss=with_masked_batch_elsewhere),
            dict(model=model_of(masking), loss=with_missing_label, poison=1e4),
            dict(model=model_of(plain), loss=after_evaluation, poison=math.nan),
        ]
        return [train(**script)[0] for script in scripts]

    found = [(each.verdict, each.rank, each.rows, each.module) for each in on_ranks(work)]
    assert found == [("repeats", 1, (2,), module) for module in ("", "", "", "last", None)]


def test_arrays_classes_slots_and_other_modules_are_put_back():
    def counting(model, inputs):
        model.counts += 1
        type(model).calls += 1
        model.slots.calls += 1
        model.metrics["loss"].calls += 1
        calls = type(model).calls + model.slots.calls + model.metrics["loss"].calls
        return plain(model, inputs) * float(model.counts[0]) / calls**2

    class Slots:
        __slots__ = ("calls",)

    def work():
        import numpy

        ends = []
        for disable in ("second-run", ()):
            ds_gradfix.apply(disable=disable)
            model = model_of(counting, counts=numpy.zeros(2), slots=Slots(), metrics={"loss": torch.nn.Module()})
            model.slots.calls = model.metrics["loss"].calls = 0
            ends.append(train(model, poison=math.nan))
        return ends

    (_, without), (incident, weights) = on_ranks(work)
    assert incident.verdict == "repeats" and weights == without


def test_unusual_modules_and_attributes_are_recorded_without_a_word():
    class Settings(dict):
        def __init__(self, **values):
            vars(self).update(values)
            self.update(values)

    def work():
        import numpy

        class Scripted(torch.jit.ScriptModule):
            @torch.jit.script_method
            def forward(self, inputs):
                return inputs.tanh()

        def changing(engine, inputs, is_bad):
            engine.module.history = [1.0, 2.0] if engine.micro_steps % 2 else numpy.float32(1)
            return loss_of(engine, inputs, is_bad)

        ds_gradfix.apply()
        model = model_of(plain, settings=Settings(values=1), lazy=[torch.nn.UninitializedBuffer()])
        model.scripted = Scripted()
        with captured_messages() as warnings:
            train(model, changing)
        return warnings

    assert on_ranks(work) == []


def test_a_running_sum_of_losses_keeps_no_inputs():
    def work():
        def keeping(engine, inputs, is_bad):
            losses.append(loss_of(engine, inputs, is_bad))
            return losses[-1]

        ds_gradfix.apply()
        losses = []
        train(model_of(plain), keeping)
        gc.collect()
        return len(losses), sum(type(each) is KeptForward for each in gc.get_objects())

    assert on_ranks(work) == (6, 2)


def test_an_inner_attribute_that_the_script_has_set_back_does_not_blame_the_device():
    class Divides(torch.nn.Module):
        count = 4

        def forward(self, inputs):
            return inputs / self.count

    def varying(engine, inputs, is_bad):
        engine.module[-1].count = 0 if is_bad else 4
        loss = loss_of(engine, inputs, is_bad)
        engine.module[-1].count = 4
        return loss

    def work():
        ds_gradfix.apply()
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5)), Divides())
        return train(model, varying, bad_micro_batch=2)[0].verdict

    assert on_ranks(work) == "unknown"
