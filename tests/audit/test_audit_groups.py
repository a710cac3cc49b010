"""The audit judges the groups' settings and step counts across a resume, and their count against the scheduler's."""

import json
from dataclasses import replace

import pytest
from helpers import as_a_fork, build, on_ranks, train

import ds_gradfix
from ds_gradfix.audit import state_file
from ds_gradfix.patches import _missed_steps
from ds_gradfix.runtime.state import state_of
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.replay.case import Case

pytestmark = pytest.mark.any_release
ADAM = Case(optimizer="adam", groups=2, weight_decay=0.1, steps=3, unused="step")
CASES = {stage: replace(ADAM, stage=stage) for stage in (0, 2, 3)}


def swap_rates(inner):
    one, other = inner.param_groups
    one["lr"], other["lr"] = other["lr"], one["lr"]


def shorten_betas(inner):
    inner.param_groups[1]["betas"] = (0.5, 0.75)


def restart_counts(inner):
    for state in inner.state.values():
        state["step"] = state["step"] * 0


def raise_eps_on_one_rank(inner):
    inner.param_groups[0]["eps"] *= 1 + torch.distributed.get_rank()


FAULTS = {
    swap_rates: "lr is",
    shorten_betas: "betas is 0.5, 0.75 for",
    restart_counts: "step count is 0 for",
    raise_eps_on_one_rank: "differ between the ranks",
}


def resumed(case, folder, in_load=id, before=id, **options):
    """Returns the load's record. `in_load` acts on the optimizer as a part of DeepSpeed's load."""
    trainee = build(case)
    inner, load = trainee.adapter.inner, trainee.adapter.inner.load_state_dict
    inner.load_state_dict = as_a_fork(lambda state: (load(state), in_load(inner)))
    before(inner)
    trainee.engine.load_checkpoint(folder, "tag", **options)
    return ds_gradfix.last_audit(trainee.engine)


def saved(case, folder):
    ds_gradfix.apply()
    trainee = train(case)
    trainee.engine.save_checkpoint(folder, "tag")
    torch.distributed.barrier()
    return trainee


@pytest.mark.long
@pytest.mark.parametrize("stage", CASES)
def test_what_a_load_gets_wrong_is_named_and_what_a_script_means_is_not(stage, tmp_path):
    def work(case, folder):
        saved(case, folder)
        for plant, words in FAULTS.items():
            (finding,) = resumed(case, folder, plant).findings
            assert finding.kind == "resume" and words in finding.text, finding.text
        meant = [{}, {"before": shorten_betas}, {"before": shorten_betas, "load_optimizer_states": False}]
        for options in meant:
            record = resumed(case, folder, **options)
            assert (record.findings, record.passed, record.not_judged) == ([], ("resume",), {}), options
        kept = resumed(case, folder, in_load=shorten_betas, before=shorten_betas)
        assert not kept.findings and "the script may mean it" in kept.not_judged["resume-settings"]

    on_ranks(work, CASES[stage], str(tmp_path))


def test_the_steps_that_a_parameter_has_missed(tmp_path):
    def work(case, folder):
        first = saved(case, folder)
        assert state_of(first.engine).adapter.usage.missed
        read, _missed_steps.read_beside = _missed_steps.read_beside, lambda *arguments: None
        (finding,) = resumed(case, folder).findings
        assert "count of missed steps is 0" in finding.text and "optional.weight" in finding.parameters
        _missed_steps.read_beside = read
        (tmp_path / "tag" / _missed_steps.FILE).unlink(missing_ok=True)
        record = resumed(case, folder)
        assert not record.findings and "is not in use" in record.not_judged["resume-settings"]

        if torch.distributed.get_rank() == 0:  # The first release wrote no groups.
            content = json.loads((path := tmp_path / "tag" / state_file.NAME).read_text())
            del content["groups"], content["sha256"]
            path.write_text(json.dumps({**content, "sha256": state_file._digest(content)}))
        record = resumed(case, folder, restart_counts)
        assert record.passed == ("resume",) and "has no settings" in record.not_judged["resume-settings"]

    on_ranks(work, CASES[2], str(tmp_path))


def test_a_scheduler_that_counts_other_groups_than_the_engine_steps():
    def findings(make_groups, make_scheduler, before=id, after=id):
        import deepspeed

        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(make_groups(model), 0.1)
        scheduler = make_scheduler(optimizer)
        before((model, optimizer))
        config = Case().deepspeed_config()
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
        after((model, optimizer))
        scheduler.step = lambda *arguments: None  # From 2.10, torch's own raises if the counts differ.
        engine.backward(engine(torch.ones(1, 4)).sum())
        engine.step()
        return [each.text for each in ds_gradfix.last_audit(engine).findings if each.kind == "rate"]

    def work():
        from deepspeed.runtime.lr_schedules import WarmupLR

        def add_bias(both):
            both[1].add_param_group({"params": [both[0].bias]})

        def with_empty_group(place):
            return lambda model: [{"params": [], "lr": 0.5}, {"params": model.parameters()}][::place]

        ds_gradfix.apply(disable="empty-group")
        weight, warmup = lambda model: [model.weight], lambda optimizer: WarmupLR(optimizer, 0.0, 0.1, 10)
        (text,) = findings(weight, warmup, before=add_bias)
        assert "group 1 does not follow the schedule" in text
        assert findings(weight, warmup, after=add_bias) == []
        steps = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1)  # noqa: E731
        (text,) = findings(with_empty_group(1), steps)
        assert "group 0 gets the learning rate of another" in text
        assert findings(with_empty_group(-1), steps) == []

    on_ranks(work, ranks=1)
