"""`ds-gradfix diff` on the journals of real runs."""

from dataclasses import replace

import pytest
from helpers import on_ranks
from journals import VERSION_1, command, lines_of, record_regression, write_journal

import ds_gradfix
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.frameworks.trial import _on_ranks
from ds_gradfix.verify.replay.case import Case

BASE = Case(stage=2, steps=6, clip=0.5)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return record_regression(tmp_path_factory.mktemp("base"), BASE, audit_every=1)


@pytest.mark.long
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
    other = edited(base, tmp_path, lambda each: each["type"] != "fingerprints" or each["step"] in (1, 2, 5))
    code, text = command(capsys, "diff", base, other)
    assert code == 0 and "from step 1 to 6" in text and "compared in 3 of 6 steps" in text


def edited(folder, place, keep, name="edited.jsonl"):
    """`keep` may also change the record."""
    return write_journal(place / name, filter(keep, lines_of(folder)))


def test_too_little_is_no_agreement(base, tmp_path, capsys):
    short = edited(base, tmp_path, lambda each: each.get("step", 0) <= 2)
    holed = edited(base, tmp_path, lambda each: each.get("step") != 4, "holed.jsonl")
    for arguments, words in [
        ([base, short], "A has 4 steps that the other lacks"),
        ([holed, base], "B has 1 step that the other lacks"),
        ([base, short, "--steps", 3], "A has 1 step that the other lacks"),
        ([base, base, "--steps", 7], "--steps asks for 7, and gradients were compared in 6 steps"),
    ]:
        code, text = command(capsys, "diff", *arguments)
        assert code == 1 and text.startswith("Too little was compared") and words in text
    code, result = command(capsys, "diff", base, short, "--steps", 2, "--json")
    assert (code, result["steps_compared"], result["shortfall"], result["not_compared"]) == (0, 2, None, [])


@pytest.mark.parametrize("flag", ["--steps=0", "--tolerance=-1", "--tolerance=nan", "--tolerance=5"])
def test_a_senseless_flag_is_refused(flag, capsys):
    code, text = command(capsys, "diff", VERSION_1, VERSION_1, flag)
    assert code == 2 and f"{flag.partition('=')[0]} is" in text


def test_what_an_old_journal_lacks_is_said(capsys):
    code, text = command(capsys, "diff", VERSION_1, VERSION_1)
    assert code == 0 and "Not compared, for lack of a record: the optimizer's settings, the loss." in text


def scaled(record, step, kind, factor, name=None):
    for key, row in record["tensors"].items() if (record["type"], record.get("step")) == ("fingerprints", step) else ():
        if name in (None, key):
            row[kind] = [*(each * factor for each in row[kind][:-1]), row[kind][-1] * factor**2]
    return True


def test_a_given_tolerance_holds_in_every_step(base, tmp_path, capsys):
    other = edited(base, tmp_path, lambda each: scaled(each, 5, "gradient", 1.003))
    codes = [command(capsys, "diff", base, other, *flags)[0] for flags in ([], ["--tolerance", 0.002])]
    other = edited(base, tmp_path, lambda each: scaled(each, 1, "gradient", 1.05))
    codes += [command(capsys, "diff", base, other, *flags)[0] for flags in ([], ["--tolerance", 0.1])]
    assert codes == [0, 1, 1, 0] and command(capsys, "diff", base, base, "--tolerance", 0)[0] == 0


@pytest.mark.parametrize("history", ["none", "same", "own"])
def test_drift_counts_from_a_shared_start_or_checkpoint(history, base, tmp_path, capsys):
    """The six recorded steps become steps 1,001 to 1,006, which is far beyond the horizon of a run from step 1."""

    def late(name, factor):
        start, *records = lines_of(base)
        for each in records:
            scaled(each, 3, "gradient", factor)
            scaled(each, 1, "weight", factor if history == "own" else 1)
            each["step"] += 1000
        earlier = [{**each, "step": 1} for each in lines_of(base)[1:3]]
        earlier += [{**earlier[0], "step": number} for number in range(2, 1001)]
        resume = {"type": "resume", "step": 1000}
        return write_journal(tmp_path / name, [start, *(earlier if history != "none" else ()), resume, *records])

    one, other = late("a", 1), late("b", 1.1)
    code, result = command(capsys, "diff", one, other, "--json")
    if history == "own":
        assert (code, result["steps_compared"], result["steps_beyond_tolerance"]) == (0, 500, 506)
        code, text = command(capsys, "diff", one, other, "--steps", 1006)
        assert code == 1 and "give a --tolerance" in text
    else:
        assert (code, result["parting"]["step"], result["parting"]["cause"]) == (1, 1003, "gradient")


def test_the_earliest_cause_is_named(tmp_path, capsys):
    """A small gradient may be all rounding, so its update passes. Here it is what makes the next gradient differ."""

    def damp(model):
        model[0].weight.register_hook(lambda grad: grad * 1e-3)

    def spoil(engine, step):
        inner, weight = engine.basic_optimizer, engine.module[0].weight
        if step == 2:
            inner.state[weight]["exp_avg"].neg_()

    case = replace(BASE, stage=0, ranks=1, steps=4)
    for name, loop in (("a", None), ("b", spoil)):
        record_regression(tmp_path / name, case, meddle=damp, loop=loop, audit_every=1)
    parting = command(capsys, "diff", tmp_path / "a", tmp_path / "b", "--json")[1]["parting"]
    assert (parting["step"], parting["cause"], parting["parameters"]) == (2, "update", ["0.weight"])
    assert parting["text"].endswith("of step 3.")
    sparse = edited(tmp_path / "b", tmp_path, lambda each: each["type"] != "fingerprints" or each["step"] in (1, 3))
    assert "It may have begun from step 2 on" in command(capsys, "diff", tmp_path / "a", sparse)[1]


def two_groups(**settings):
    return lambda model: [{"params": model[0].parameters()}, {"params": model[2].parameters(), **settings}]


@pytest.mark.any_release
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_settings_are_compared_by_parameter(stage, base, tmp_path, capsys):
    record_regression(tmp_path, replace(BASE, stage=stage, steps=1), groups=two_groups(weight_decay=0.02))
    parting = command(capsys, "diff", base, tmp_path, "--json")[1]["parting"]
    assert (parting["step"], parting["cause"], parting["parameters"]) == (1, "settings", ["2.weight", "2.bias"])
    assert parting["text"] == "The optimizer's weight_decay is 0.01 in A, and 0.02 in B."


def shifted_output(model):
    model.register_forward_hook(lambda module, inputs, output: output + 0.5)


def hooked(change, from_step=1):
    def meddle(model):
        calls = []
        model[2].bias.register_hook(lambda grad: change(grad) if calls.append(1) or len(calls) >= from_step else grad)

    return meddle


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "step", "cause", "words"),
    [
        (dict(seed=1), 1, "initial weights", "different initial weights"),
        (dict(data_seed=1), 1, "data", "different data"),
        (dict(rate=0.02), 1, "rate", "0.01 in A, and 0.02 in B"),
        (dict(meddle=hooked(lambda grad: grad.flip(0), 3)), 3, "gradient", "differs in 1 of 4 tensors"),
        (dict(meddle=shifted_output), 1, "loss", "the same, but the loss is"),
        (dict(groups=two_groups(lr=0.001)), 1, "rate", "lr is 0.01 in A, and 0.001 in B"),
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
    assert (code, result["fingerprinted_steps"], result["notes"], result["not_compared"]) == (0, 3, [], [])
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


@pytest.mark.long
def test_runs_with_other_fingerprinted_steps_agree_across_the_gaps(tmp_path, capsys):
    long = replace(BASE, steps=33)
    dense = record_regression(tmp_path / "dense", long, audit_every=1)
    for precision, fingerprinted in (("fp16", 5), ("bf16", 4)):  # In bf16, step 32 is beyond the horizon.
        sparse = record_regression(tmp_path / precision, replace(long, stage=1, precision=precision))
        code, result = command(capsys, "diff", dense, sparse, "--json")
        assert (code, result["fingerprinted_steps"], result["not_compared"]) == (0, fingerprinted, []), result


def test_the_latest_job_is_found_across_time_zones(base, tmp_path, capsys):
    start, *rest = lines_of(base)
    times = {
        "engine-1": "2026-01-01T09:00:00-0800",
        "engine-1-job-2": "2026-01-01T12:00:00+0100",
        "engine-1-job-3": "?",
    }
    for name, time in times.items():
        write_journal(tmp_path / f"{name}.jsonl", [{**start, "time": time, "job": name}, *rest])
    code, text = command(capsys, "diff", base, tmp_path)
    assert code == 0 and "engine-1.jsonl" in text.partition("The latest was compared")[2]
