"""`report` and `diff` refuse what is past their limits in one line, and grow linearly below them."""

import copy
import json
import os
import sys
from collections import Counter

import pytest
from helpers import run_command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from journals import VERSION_1, command, lines_of, summaries_of, write_journal

from ds_gradfix.journal import records

RECORDS = lines_of(VERSION_1)
START, STEP, FINGERPRINTS, AUDIT, _, LAYERS, _ = RECORDS
TEXT = (VERSION_1 / "engine-1.jsonl").read_text()


def assert_refused(capsys, place, cause):
    for arguments in (["report", place], ["diff", place, VERSION_1]):
        code, text = command(capsys, *arguments)
        assert code == 2 and cause in text and text.count("\n") == 1 and len(text) < 600, text


def test_a_huge_line_is_refused_within_a_gigabyte(tmp_path):
    with (tmp_path / "engine-1.jsonl").open("wb") as file:
        file.truncate(2**31)
    done = run_command("bash", "-c", 'ulimit -v 1000000; exec "$0" -m ds_gradfix report "$1"', sys.executable, tmp_path)
    assert done.returncode == 2 and done.stderr.endswith("line 1, is longer than the limit of 128 MiB.\n")


def test_a_line_that_unfolds_beyond_the_memory_is_refused(tmp_path):
    (tmp_path / "engine-1.jsonl").write_bytes(b"[" + b"{}," * 2**23 + b"1]\n")
    done = run_command("bash", "-c", 'ulimit -v 300000; exec "$0" -m ds_gradfix report "$1"', sys.executable, tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "more memory" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"clip_limit":0.01', '"clip_limit":' + "9" * 400, "limit of 100 digits"),
        ('"step":1,', f'"step":{"9" * 10**6},', "limit of 100 digits"),
        ('"step":1,', f'"step":{2**64},', "count above the limit"),
        ('"clip_limit":0.01', '"clip_limit":1e999', "limit of 1e+100"),
        ('"clip_limit":0.01', '"clip_limit":NaN', "limit of 1e+100"),
        ('"stem.weight"', f'"{"1" * 5000}"', "limit of 4,000 characters"),
        ('"config":{', '"config":{"a":' + "[" * 64 + "]" * 64 + ",", "limit of 64 levels"),
        ('"config":{', '"config":' + "[" * 10**6, "limit of 64 levels"),
        ("\n", "\r", "is not JSON"),
    ],
    ids=lambda text: text[:24],
)
def test_a_record_past_a_limit_is_refused(old, new, cause, tmp_path, capsys):
    (tmp_path / "engine-1.jsonl").write_bytes(TEXT.replace(old, new).encode())
    assert_refused(capsys, tmp_path, cause)


def test_what_is_no_file_is_refused(tmp_path, capsys):
    os.mkfifo(tmp_path / "engine-1.jsonl")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "empty").touch()
    causes = {
        tmp_path: "not a regular file",
        "/dev/zero": "not a regular file",
        "x" * 5000: "name too long",
        tmp_path / "loop": "cannot be read",
        tmp_path / "empty": "is empty",
    }
    for place, cause in causes.items():
        assert_refused(capsys, place, cause)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda: "\ufeff" + TEXT.replace("\n", "\r\n\r\n").rstrip(),
        lambda: "".join(json.dumps(each, sort_keys=True) + "\n" for each in RECORDS),
    ],
    ids=["by an editor", "by a JSON tool"],
)
def test_a_journal_that_was_saved_again_reads_the_same(rewrite, tmp_path, capsys):
    (tmp_path / "engine-1.jsonl").write_bytes(rewrite().encode())
    (summary,), (wanted,) = summaries_of(capsys, tmp_path), summaries_of(capsys, VERSION_1)
    assert {**summary, "path": ""} == {**wanted, "path": ""}


def test_a_clip_limit_of_infinity_is_read(tmp_path, capsys):
    path = write_journal(tmp_path / "engine-1.jsonl", [START, {**STEP, "clip_limit": None}])
    assert "no limit" in command(capsys, "report", path)[1]


def test_a_plot_has_limits_too(tmp_path, capsys):
    many_layers = {**LAYERS, "norms": {f"a{index}.0.weight": [1, 1, 1] for index in range(300)}}
    for content in ([START, STEP] * 17, [START, many_layers]):
        path = write_journal(tmp_path / "engine-1.jsonl", content)
        code, text = command(capsys, "report", path, "--plot", tmp_path / "plot.png")
        assert code == 2 and "limit of --plot" in text


ODD = [None, True, -1, 0, 2**53, 1e99, -1e99, 5e-324, "", "\ud800\x1b\n", [], [None], {}, {"": {}}]


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_no_value_anywhere_gives_a_traceback(tmp_path, capsys, data):
    value = changed = copy.deepcopy(RECORDS)
    while True:
        owner, key = value, data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = owner[key]
        if not (isinstance(value, (dict, list)) and value and data.draw(st.integers(0, 7))):
            break
    owner[key] = data.draw(st.sampled_from(ODD))
    path = write_journal(tmp_path / "engine-1.jsonl", changed)
    for arguments in (["report", path], ["diff", path, VERSION_1], ["diff", path, path]):
        code, text = command(capsys, *arguments)
        assert code in (0, 1, 2) and text.replace("\n", "").isprintable()


STORIES = {
    "resumes": lambda index: [{"type": "resume", "step": index}, {**STEP, "step": index + 1}],
    "launches": lambda index: [START, {"type": "resume", "step": index}, {**STEP, "step": index + 1}],
    "jobs": lambda index: [START, STEP],
    "mixed jobs": lambda index: [START, STEP, {**STEP, "step": 3}, {**STEP, "step": 2}, {**STEP, "step": 4}],
    "audits": lambda index: [{**AUDIT, "not_judged": {str(index): ""}, "findings": [{"kind": index, "text": ""}]}],
}


@pytest.mark.parametrize("story", STORIES)
def test_the_work_grows_linearly(story, tmp_path, capsys, monkeypatch):
    """It counts lines of Python. Builtins such as min() run none, so a record's values have comparisons in Python."""
    counts = Counter()

    class Step(int):
        def __lt__(self, other):
            return int(self) < other

        def __gt__(self, other):
            return int(self) > other

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            return str(self) == other

    def parse(line):
        record = records.parse(line)
        if "step" in record:
            record["step"] = Step(record["step"])
        if "not_judged" in record:
            record["not_judged"] = dict.fromkeys(map(Name, record["not_judged"]))
        return record

    def lines_run(size):
        def trace(frame, event, argument):
            counts[size] += 1
            return trace

        content = [START, STEP, FINGERPRINTS, *(each for index in range(1, size) for each in STORIES[story](index))]
        # It is written with spaces, so that each line goes through the parser.
        (path := tmp_path / "engine-1.jsonl").write_text("".join(json.dumps(each) + "\n" for each in content))
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            assert command(capsys, "report", path)[0] == (story == "audits")
            command(capsys, "diff", path, path)
        finally:
            sys.settrace(earlier)
        return counts[size]

    monkeypatch.setattr("ds_gradfix.journal.reader.parse", parse)
    _, small, medium, large = map(lines_run, (2, 50, 150, 250))
    assert large - medium <= 1.01 * (medium - small)
