"""A name, a path or a journal's field can neither steer the terminal nor forge a line."""

import math

import pytest
from helpers import all_warnings
from journals import VERSION_1, command, lines_of, write_journal

import ds_gradfix
from ds_gradfix import messages
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

ODD = "a\x1b[2J\x9b\u202e\r\nFORGED\n  FORGED"


def assert_inert(text):
    lines = text.split("\n")
    assert "FORGED" in text and all(line.isprintable() and not line.lstrip().startswith("FORGED") for line in lines)


def test_any_message_and_any_error_keeps_only_its_own_lines():
    with captured_messages() as said:
        messages.warn("é\x1b[2J\n[ds_gradfix] fine\n  More.")
    error = ds_gradfix.GradfixError("é\x1b[2J\n[ds_gradfix] fine\n  More.")
    assert said == [str(error)] == ["é\\x1b[2J\\n[ds_gradfix] fine\n  More."]


def test_names_and_paths_in_a_real_run():
    def work():
        import torch

        (model := torch.nn.Sequential()).add_module(ODD, probe.make_model((2,), (2,)))
        model[0].layers[0].register_parameter(ODD, odd := torch.nn.Parameter(torch.ones(2)))
        engine = probe.build(Case(stage=2, ranks=1), model)
        for gain in [1] * 21 + [1e4, math.nan, math.nan]:
            engine.backward(engine([[1.0], [1.0]]) + (odd * gain).sum())
            engine.step()
        engine.save_checkpoint(str(folder := scratch_folder() / ODD), "tag")
        for name in ("ds_gradfix.json", "ds_gradfix_norms.json"):
            (folder / "tag" / name).write_text("{")
        engine.load_checkpoint(str(folder))

    texts = all_warnings(work, ranks=1, settings={"skip_spikes": 10, "disable": "second-run"})
    for words in ("largest parts", "too large to square", "gradient of its", "not audited", "no spike"):
        assert_inert(next(text for text in texts if words in text))


@pytest.mark.parametrize(
    "arguments",
    [["report", ODD], ["diff", ODD, ODD], ["check", ODD], ["report", VERSION_1, "--plot", f"{ODD}/plot.png"]],
    ids=["report", "diff", "check", "plot"],
)
def test_an_argument_in_an_error(arguments, capsys):
    code, text = command(capsys, *arguments)
    assert code == 2
    assert_inert(text)


def test_an_unknown_argument(capsys):
    with pytest.raises(SystemExit):
        command(capsys, "status", ODD)
    assert_inert(capsys.readouterr().err)


def test_a_journals_fields(tmp_path, capsys):
    start, step, fingerprints, audit, *_ = lines_of(VERSION_1)
    start = {**start, "run": {**start["run"], "model": ODD}, "patches": {"unrepaired": [ODD]}}
    audit = {**audit, "not_judged": {ODD: ""}, "findings": [{"text": ODD.partition("\n  ")[0]}]}
    name = f"{ODD}. FORGED, FORGED"
    tensors = {**fingerprints["tensors"], name: fingerprints["tensors"]["stem.weight"]}
    for changed in ([{**step, "skip_reason": name}], [step, {**fingerprints, "tensors": tensors}]):
        path = write_journal(tmp_path / ODD, [start, *changed, audit])
        for arguments, wanted in ((["report", path], 1), (["diff", VERSION_1, path], 1)):
            code, text = command(capsys, *arguments)
            assert code == wanted
            assert_inert(text)
