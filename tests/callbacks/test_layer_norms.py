"""Per-layer norms are plain PyTorch's, in every family, and reach the loggers in a few groups."""

import math
from dataclasses import replace

import pytest
from helpers import build, on_ranks
from trainer_run import lora_model, options, rows

import ds_gradfix
from ds_gradfix.step.layers import MOST_BLOCKS, LayerNorms, by_block
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES

CASES = {
    **{name: replace(case, clip=CLIP, accumulation=2, groups=2) for name, case in FAMILIES.items()},
    "tensor-parallel": Case(stage=1, tensor_parallel=2, clip=CLIP),
    "experts": Case(stage=2, experts=2, clip=CLIP),
}


def measured_and_wanted(case):
    from ds_gradfix.verify.replay.reference import Reference

    ds_gradfix.apply(layer_norms_every=1)
    trainee, reference = build(case), Reference(case, "cpu")
    trainee.step(0)
    before = {name: master.flatten().clone() for name, master in reference.masters.items()}
    gradients = {name: each.mean(0) for name, each in reference._micro_batch_gradients(0).items()}
    after = reference.step(0, before).weights
    wanted = [[float(each.norm()) for each in (gradients[n], after[n], after[n] - before[n])] for n in gradients]
    return ds_gradfix.layer_norms(trainee.engine), dict(zip(gradients, wanted))


@pytest.mark.any_release
@pytest.mark.parametrize("name", CASES)
def test_they_are_pytorchs_on_every_rank(name):
    case = CASES[name]
    (norms, wanted), *others = run_ranks(measured_and_wanted, case, ranks=case.ranks)
    assert all(each == norms for each, _ in others)
    if norms.keys() != wanted.keys():  # A split model has other names, and its parts share them.
        assert case.pipeline or case.tensor_parallel or case.experts
        norms, wanted = ({"all": [math.hypot(*column) for column in zip(*each.values())]} for each in (norms, wanted))
    for key, values in wanted.items():
        assert list(norms[key]) == pytest.approx(values, rel=max(case.tolerance, 2e-3)), key


def test_only_every_nth_step_is_measured_and_a_skipped_one_shows_its_culprit():
    def work():
        ds_gradfix.apply(layer_norms_every=2)
        trainee, seen = build(Case(stage=2, fault=InjectedFault(math.inf))), []
        for step in range(3):
            trainee.step(step)
            seen.append(ds_gradfix.layer_norms(trainee.engine))
        return seen

    first, skipped, third = on_ranks(work)
    assert first is None and third == skipped
    assert [name for name, each in skipped.items() if math.isinf(each.gradient)] == ["head.weight"]
    assert all(each.update == 0 < each.weight for each in skipped.values())


def test_a_deep_model_makes_few_groups_that_add_up():
    names = [f"model.layers.{layer}.mlp.experts.{expert}.weight" for layer in range(80) for expert in range(4)]
    values = by_block({name: LayerNorms(1.0, 2.0, 0.0) for name in [*names, "lm_head.weight"]})
    gradients = {key: value for key, value in values.items() if key.startswith("layer_gradient/")}
    assert len(gradients) <= MOST_BLOCKS and math.hypot(*gradients.values()) == pytest.approx(321**0.5)
    assert values["layer_weight/lm_head"] == 2 and values["layer_gradient/model.layers.78-79"] == pytest.approx(8**0.5)


def test_they_reach_deepspeeds_monitors():
    def work():
        ds_gradfix.apply(layer_norms_every=1)
        monitor = {"csv_monitor": {"enabled": True, "output_path": str(scratch_folder()), "job_name": "job"}}
        build(Case(stage=2, config=monitor)).step(0)
        return [path.name for path in scratch_folder().rglob("*layer_*head.csv")]

    assert len(on_ranks(work)) == 3


def test_they_reach_trainers_reporters_and_not_its_console():
    def work():
        import contextlib
        import io

        import transformers

        class Reporter(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs, **kwargs):
                reported.append([key for key in logs if key.startswith("layer_gradient/")])

        ds_gradfix.apply(layer_norms_every=2)
        reported, arguments = [], transformers.TrainingArguments(**options(max_steps=3))
        with contextlib.redirect_stdout(io.StringIO()) as console:
            transformers.Trainer(lora_model(), arguments, train_dataset=rows(), callbacks=[Reporter()]).train()
        return reported, console.getvalue()

    reported, console = on_ranks(work)
    assert [len(keys) for keys in reported[:3]] == [0, 2, 0] and reported[1][1].endswith("transformer.h.1")
    assert "grad_norm_pre_clip" in console and "layer_" not in console
