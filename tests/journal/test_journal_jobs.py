"""Jobs that share a journal's folder stay apart, and a resume continues its own job."""

import os
import shutil

import pytest
from helpers import build, on_ranks, train
from journals import VERSION_1, command, lines_of, record, summaries_of, write_journal

import ds_gradfix
from ds_gradfix.journal import writer
from ds_gradfix.verify.replay.case import Case

CASE = Case(stage=2, steps=2, ranks=1)


def outline(capsys, place):
    return [(each["steps"], each["resumed_at"], each["repeated_steps"]) for each in summaries_of(capsys, place)]


def go_on(trainee, steps):
    for _ in range(steps):
        trainee.step(0)


def saving_job(journal, checkpoints):
    """Saves at step 2, and ends at step 4."""
    ds_gradfix.apply(journal=journal)
    (trainee := train(CASE)).engine.save_checkpoint(str(checkpoints))
    go_on(trainee, 2)
    return trainee


def resuming_job(journal, checkpoints, steps=1, **how):
    ds_gradfix.apply(journal=journal)
    (trainee := build(CASE)).engine.load_checkpoint(str(checkpoints), **how)
    go_on(trainee, steps)
    return trainee


def launch(job, *args, **kwargs):
    on_ranks(lambda: job(*args, **kwargs) and None, ranks=1)


def as_another_process():
    writer._engines.clear()
    writer._jobs_of_this_process.clear()


@pytest.fixture(scope="module")
def first_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    launch(saving_job, folder / "run", folder / "saved")
    return folder


@pytest.fixture
def place(first_job, tmp_path):
    """Both the journal and the checkpoint have moved, which changes nothing."""
    return shutil.copytree(first_job, tmp_path / "moved")


def test_a_later_job_has_its_own_file_even_with_the_same_config(place, first_job, capsys):
    record(place / "run", CASE)
    assert outline(capsys, place / "run") == [(4, [], 0), (2, [], 0)]
    assert lines_of(place / "run") == lines_of(first_job / "run")
    code, result = command(capsys, "diff", first_job / "run", place / "run", "--steps", 2, "--json")
    assert (code, result["last_step"]) == (0, 2) and "engine-1-job-2.jsonl" in result["notes"][-1]


def test_each_resume_finds_its_own_job(place, capsys):
    launch(saving_job, place / "run", place / "other")
    launch(resuming_job, place / "run", place / "other", steps=3)
    launch(resuming_job, place / "run", place / "saved")
    assert outline(capsys, place / "run") == [(3, [2], 2), (5, [2], 2)]
    assert sorted(os.listdir(place / "run")) == ["engine-1-job-2.jsonl", "engine-1.jsonl"]


@pytest.mark.parametrize(
    ("how", "second"),
    [(dict(steps=0), (0, [2], 0)), (dict(load_optimizer_states=False), (1, [2], 0))],
    ids=["evaluation", "fine-tuning"],
)
def test_a_load_that_is_no_resume_leaves_the_first_job_alone(how, second, place, capsys):
    launch(resuming_job, place / "run", place / "saved", **how)
    assert outline(capsys, place / "run") == [(4, [], 0), second]


@pytest.mark.parametrize(
    "content", [None, "{", '{"version": 1, "journals": [{"job": "x", "file": "../engine-1.jsonl", "step": 2}]}']
)
def test_a_checkpoint_of_unknown_origin_continues_nothing(content, place, capsys):
    (path := place / "saved" / "global_step2" / "ds_gradfix_journal.json").unlink()
    if content is not None:
        path.write_text(content)
    launch(resuming_job, place / "run", place / "saved")
    assert outline(capsys, place / "run") == [(4, [], 0), (1, [2], 0)]


def test_jobs_at_the_same_time_stay_whole_also_if_one_resumes_the_others_checkpoint(tmp_path, capsys):
    def work():
        first = saving_job(tmp_path / "run", tmp_path / "saved")
        as_another_process()
        unrelated = build(CASE)
        as_another_process()
        branch = resuming_job(tmp_path / "run", tmp_path / "saved")
        for trainee in [first, unrelated, branch] * 2:
            go_on(trainee, 1)

    on_ranks(work, ranks=1)
    assert sorted(outline(capsys, tmp_path / "run")) == [(2, [], 0), (5, [2], 2), (6, [], 0)]


def replace_with_another_jobs(path):
    shutil.copy(VERSION_1 / "engine-1.jsonl", path)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda path: path.rename(f"{path}.1"),
        lambda path: os.truncate(path, 0),
        lambda path: shutil.rmtree(path.parent),
        replace_with_another_jobs,
    ],
    ids=["renamed", "emptied", "cleared", "replaced"],
)
def test_a_journal_that_is_taken_away_in_mid_run_begins_anew(disturb, tmp_path, capsys):
    def work():
        ds_gradfix.apply(journal=tmp_path / "run")
        trainee = train(CASE)
        shutil.copy(tmp_path / "run" / "engine-1.jsonl", tmp_path / "earlier")
        disturb(tmp_path / "run" / "engine-1.jsonl")
        go_on(trainee, 3)

    on_ranks(work, ranks=1)
    *others, own = summaries_of(capsys, tmp_path / "run")
    assert (own["first_step"], own["steps"]) == (3, 3) and "ZeRO-2" in own["run"]
    assert [each["steps"] for each in others] == ([2] if disturb is replace_with_another_jobs else [])
    with open(tmp_path / "earlier", "ab") as earlier, open(own["path"], "rb") as later:
        shutil.copyfileobj(later, earlier)
    assert outline(capsys, tmp_path / "earlier") == [(5, [], 0)]


def test_writing_goes_on_in_the_same_file_once_the_disk_has_room(tmp_path, capsys):
    def work():
        import resource

        ds_gradfix.apply(journal=tmp_path)
        trainee, limits = train(CASE), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "engine-1.jsonl").stat().st_size + 10, limits[1]))
        go_on(trainee, 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        go_on(trainee, 1)

    on_ranks(work, ranks=1)
    assert [(each["steps"], each["last_step"]) for each in summaries_of(capsys, tmp_path)] == [(3, 5)]


def without_ids(story):
    """A, B and C start jobs, of which B has another model and C another config. r3 is a resume, and 3 a step."""
    start, step, fingerprints, *_ = lines_of(VERSION_1)
    starts = {
        "A": start,
        "B": {**start, "run": {**start["run"], "model": "Other"}},
        "C": {**start, "config": {**start["config"], "gradient_clipping": 7}},
    }
    for word in story.split():
        if word in starts:
            yield starts[word]
        elif word.startswith("r"):
            yield {"type": "resume", "step": int(word[1:])}
        else:
            yield from ({**each, "step": int(word)} for each in (step, fingerprints))


@pytest.mark.parametrize(
    ("story", "jobs", "is_mixed"),
    [
        ("A 1 2 3 B 1 2 3 4 5", [(3, [], 0), (5, [], 0)], False),
        ("A 1 2 3 A 1", [(3, [], 0), (1, [], 0)], False),
        ("A A 1 2 3 A r2 A r2 3 4", [(4, [2, 2], 1)], False),
        ("A 1 2 3 B 1 2 A r2 3 4", [(4, [2], 1), (2, [], 0)], False),
        ("A 1 2 3 C r1 2", [(3, [], 0), (1, [1], 0)], False),
        ("7 8 A 1", [(2, [], 0), (1, [], 0)], False),
        ("A B 1 1 2 2 3 3", [(3, [], 0), (3, [], 0)], True),
        ("A 1 2 3 B 4 1 5 2 6", [(6, [], 0), (2, [], 0)], True),
        ("A 1 2 3 A 4 r1 2 5 3", [(5, [], 0), (2, [1], 0)], True),
    ],
)
def test_a_shared_file_without_job_ids_is_read_whole(story, jobs, is_mixed, tmp_path, capsys):
    path = write_journal(tmp_path / "engine-1.jsonl", without_ids(story))
    assert outline(capsys, tmp_path) == jobs
    assert {each["is_mixed"] for each in summaries_of(capsys, tmp_path)} == {is_mixed}
    code, text = command(capsys, "diff", path, path)
    assert code == (2 if is_mixed else 0), text


def test_two_copies_of_one_job_in_a_file_are_two_jobs(place, capsys):
    path = write_journal(place / "twice", lines_of(place / "run") * 2)
    assert outline(capsys, path) == [(4, [], 0)] * 2


def test_diff_takes_a_job_as_the_report_names_it(tmp_path, capsys):
    write_journal(tmp_path / "engine-1.jsonl", without_ids("A 1 2 3 C 1 2"))
    first, second = (each["path"] for each in summaries_of(capsys, tmp_path))
    assert command(capsys, "diff", first, first, "--json")[1]["last_step"] == 3
    assert command(capsys, "diff", first, second, "--json")[1]["config_differences"] == ["gradient_clipping"]
    code, text = command(capsys, "diff", first, first.replace("#1", "#3"))
    assert code == 2 and "names no job" in text
