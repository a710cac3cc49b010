"""Scripts in which the model depends on more than its inputs. A bad sample is never blamed on the device."""

import gc
import math

from helpers import on_ranks

import ds_gradfix
from ds_gradfix.callbacks.forwards import KeptForward
from ds_gradfix.utils.lazy import torch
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
    def with_count(make):
        def loss(engine, inputs, is_bad):
            engine.module.labels = make(0 if is_bad else 4)
            return engine(inputs)

        return dict(model=model_of(lambda model, inputs: plain(model, inputs).square().sum() / model.labels), loss=loss)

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
            dict(with_count(int), bad_micro_batch=2),
            dict(model=model_of(by_parameters)),
            dict(model=model_of(plain), loss=adversarial),
        ]
        return [train(**script)[0] for script in scripts]

    incidents = on_ranks(work)
    assert [each.verdict for each in incidents] == ["unknown", "unknown", "repeats", "unknown", "unknown"]
    assert not any("suspect" in each.text for each in incidents)


def test_the_sample_is_named_beside_other_outputs_missing_labels_and_evaluations():
    def logits_and_features(model, inputs):
        hidden = model.first(inputs)
        return 2 * model.last(hidden) + norm(hidden), hidden

    def masking(model, inputs, labels):
        return (model.last(model.first(inputs).exp()) - labels.nan_to_num())[~labels.isnan()].square().mean()

    def with_missing_label(engine, inputs, is_bad):
        return engine(inputs, torch.ones(4, 8).index_fill(0, torch.tensor(0), math.nan))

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
            dict(model=model_of(masking), loss=with_missing_label, poison=1e4),
            dict(model=model_of(plain), loss=after_evaluation, poison=math.nan),
        ]
        return [train(**script)[0] for script in scripts]

    found = [(each.verdict, each.rank, each.rows, each.module) for each in on_ranks(work)]
    assert found == [("repeats", 1, (2,), module) for module in ("", "", "last", None)]


def test_arrays_and_attributes_of_a_class_are_put_back():
    def counting(model, inputs):
        model.counts += 1
        type(model).calls += 1
        return plain(model, inputs) * float(model.counts[0]) / (1 + type(model).calls) ** 2

    def work():
        import numpy

        ends = []
        for disable in ("second-run", ()):
            ds_gradfix.apply(disable=disable)
            ends.append(train(model_of(counting, counts=numpy.zeros(2)), poison=math.nan))
        return ends

    (_, without), (incident, weights) = on_ranks(work)
    assert incident.verdict == "repeats" and weights == without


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
