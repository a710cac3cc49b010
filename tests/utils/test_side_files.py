"""The one writer and reader of the files beside a checkpoint."""

import errno
import os
from pathlib import Path

import pytest

from ds_gradfix.audit import state_file
from ds_gradfix.utils.side_files import SideFileError, read_beside, write_beside
from ds_gradfix.verify.harness.plugin import captured_messages


def fail_halfway(monkeypatch, error):
    write_text = Path.write_text

    def write_half(path, text, **options):
        write_text(path, text[: len(text) // 2], **options)
        raise error

    monkeypatch.setattr(Path, "write_text", write_half)


@pytest.mark.parametrize("had_one", [False, True])
def test_a_full_disk_leaves_neither_half_a_file_nor_an_earlier_one(had_one, tmp_path, monkeypatch):
    if had_one:
        write_beside(tmp_path / "a.json", {"steps": [1]})
    fail_halfway(monkeypatch, OSError(errno.ENOSPC, "No space left"))
    with captured_messages() as warnings:
        write_beside(tmp_path / "a.json", {"steps": [2]})
    with pytest.raises(SideFileError, match="No space left"):
        state_file.write(tmp_path, state_file.Saved(1, {}, {}, [], False, None))
    assert warnings == [f"Could not write {tmp_path / 'a.json'} (No space left). The checkpoint does not need it."]
    assert list(tmp_path.iterdir()) == []


def test_an_interrupt_reaches_the_script_and_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    write_beside(path := tmp_path / "a.json", {"steps": [1]})
    fail_halfway(monkeypatch, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        write_beside(path, {"steps": [2]})
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == '{"version": 1, "steps": [1]}'


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    umask = os.umask(0o027)
    try:
        write_beside(path := tmp_path / "a.json", {})
    finally:
        os.umask(umask)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o600)
    write_beside(path, {})
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 1, "ste', "is damaged (Unterminated string"),
        ('{"version": 1}', "is damaged (a value is missing or of the wrong type)"),
        ("[" * 100_000, "is damaged"),
        ('{"version": 2}', "has version 2, and this release reads version 1"),
    ],
    ids=["cut", "empty", "deep", "newer"],
)
def test_an_unusable_file_costs_a_warning_and_a_missing_one_nothing(text, words, tmp_path):
    path = tmp_path / "a.json"
    with captured_messages() as warnings:
        assert read_beside(path, lambda content: content["steps"], "so we go on") is None
        path.write_text(text)
        assert read_beside(path, lambda content: content["steps"], "so we go on") is None
    (warning,) = warnings
    assert warning.startswith(f"{path} {words}") and warning.endswith(", so we go on.")
