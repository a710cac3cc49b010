"""`ds-gradfix diff` on the journals of real runs."""

from dataclasses import replace

import pytest
from helpers import on_ranks
from journals import command, lines_of, record_regression

import ds_gradfix
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.frameworks.trial import _on_ranks
from ds_gradfix.verify.replay.case import Case

BASE = Case(stage=2, steps=6, clip=0.5)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return record_regression(tmp_path_factory.mktemp("base"), BASE, audit_every=1)


@pytest.mark.parametrize(
    "changes",
    [
        dict(stage=3, ranks=3),
        dict(stage=0, ranks=1, accumulation=4),
        dict(precision="bf16", accumulation=2, offload=True),
        dict(stage=1, precision="fp16"),
    ],
    ids=str,
)
def test_layouts_and_precisions_agree(changes, base, tmp_path, capsys):
    code, result = command(
        capsys, "diff", base, record_regression(tmp_path, replace(BASE, **changes), audit_every=1), "--json"
    )
    assert (code, result["parting"], result["fingerprinted_steps"]) == (0, None, 6)


def test_steps_without_fingerprints_are_compared_by_their_norms(base, tmp_path, capsys):
    code, text = command(capsys, "diff", base, record_regression(tmp_path, replace(BASE, steps=5), audit_every=5))
    assert code == 0 and "from step 1 to 5" in text and "compared in 4 of" in text and "A has 1 step that" in text


def hooked(change, from_step=1):
    def meddle(model):
        calls = []
        model[2].bias.register_hook(lambda grad: change(grad) if calls.append(1) or len(calls) >= from_step else grad)

    return meddle


@pytest.mark.parametrize(
    ("how", "step", "cause", "words"),
    [
        (dict(seed=1), 1, "initial weights", "different initial weights"),
        (dict(data_seed=1), 1, "data", "different data"),
        (dict(rate=0.02), 1, "rate", "0.01 in A, and 0.02 in B"),
        (dict(meddle=hooked(lambda grad: grad.flip(0), 3)), 3, "gradient", "differs in 1 of 4 tensors"),
        (dict(meddle=hooked(lambda grad: -grad)), 1, "gradient", "B's is -1 times A's"),
        (dict(meddle=hooked(lambda grad: grad / 0, 2)), 2, "skip", "B skipped it (nonfinite)"),
        (dict(meddle=lambda model: model[0].bias.requires_grad_(False)), 1, "parameters", "0.bias"),
    ],
)
def test_the_cause_is_told(how, step, cause, words, base, tmp_path, capsys):
    record_regression(tmp_path, BASE, **how)
    code, result = command(capsys, "diff", base, tmp_path, "--json")
    assert (code, result["parting"]["step"], result["parting"]["cause"]) == (1, step, cause)
    assert words in command(capsys, "diff", base, tmp_path)[1]


def test_runs_without_fingerprints_are_unusable(base, tmp_path, capsys):
    code, text = command(capsys, "diff", base, record_regression(tmp_path, BASE, audit_every=0))
    assert code == 2 and "audit_every=1" in text


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "job", [FrameworkJob(lora=True), FrameworkJob("accumulate", stage=1, clip=0.3)], ids=["trainer", "loop"]
)
def test_a_script_is_held_against_its_own_ddp_run(job, tmp_path, capsys):
    for name, settings in {"ddp": {}, "stock": {"observe": True}, "patched": {}}.items():
        _on_ranks(job, name != "ddp", {"journal": tmp_path / name, **settings}, False)
    assert lines_of(tmp_path / "ddp")[0]["releases"]["deepspeed"] is None
    code, result = command(capsys, "diff", tmp_path / "ddp", tmp_path / "patched", "--json")
    assert (code, result["fingerprinted_steps"], result["notes"]) == (0, 3, [])
    code, text = command(capsys, "diff", tmp_path / "ddp", tmp_path / "stock")
    if job.loop == "trainer" and installed_libraries().meets("transformers>=4.46.2,<4.49"):
        assert code == 1 and "The weights and the inputs are the same" in text
        assert "B's is 0.333 times (1 / the accumulation steps) A's" in text
    else:
        assert code == 0, text


@pytest.mark.parametrize("loop", ["trainer", "accumulate"])
def test_without_deepspeed_it_changes_no_bit_and_goes_on_after_a_resume(loop, tmp_path):
    job = FrameworkJob(loop, resume_at=2)
    plain, recorded = (_on_ranks(job, False, plugin, False)[0].outcome for plugin in (None, {"journal": tmp_path}))
    assert (recorded.digest, recorded.warnings) == (plain.digest, [])
    # Both halves ran in one process, so each has a file.
    steps = [(each["type"], each["step"]) for each in lines_of(tmp_path, 2)[1:] if each["type"] != "fingerprints"]
    assert steps == [("resume", 2), ("step", 3)]


def test_a_recorded_model_still_pickles_and_compiles_as_one_graph(tmp_path):
    def work():
        import pickle

        import accelerate
        import torch

        ds_gradfix.apply(journal=tmp_path)
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Sequential(torch.nn.Linear(2, 2))
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        compiled = torch.compile(accelerator.unwrap_model(model), fullgraph=True, backend="eager")
        accelerator.backward(compiled(torch.ones(1, 2)).sum())
        optimizer.step()
        return len(pickle.dumps(accelerator.unwrap_model(model)))

    assert on_ranks(work, ranks=1) and [each["type"] for each in lines_of(tmp_path)] == [
        "start",
        "step",
        "fingerprints",
    ]
