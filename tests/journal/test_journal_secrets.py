"""A journal holds no credential, and a diff still sees where two configs differ."""

import json

import pytest
from helpers import on_ranks, train
from journals import VERSION_1, command, lines_of, write_journal

import ds_gradfix
from ds_gradfix.compat.config_keys import TABLE
from ds_gradfix.journal.redaction import differing_keys, redacted_config, redacted_texts
from ds_gradfix.verify.replay.case import Case

SECRET = "S3CRET"
URLS = [f"https://me:{SECRET}@host.invalid/a", f"https://{SECRET}@host.invalid", f"s3:/bucket/a?sig={SECRET}"]
KEYS = [line.split()[0] for line in TABLE.read_text().splitlines() if not line.startswith("#")]


def nested(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


@pytest.mark.parametrize(
    "value", [SECRET, [1, SECRET], {"api_key": SECRET}, {SECRET: 1}, {"lr": SECRET}, *URLS], ids=str
)
def test_no_key_lets_a_string_through(value):
    for path in (*KEYS, "hub_token", "optimizer.params.token", "comet.api_key", "optimizer.params.others"):
        kept = redacted_config(nested(path, value), with_deepspeed=True)
        assert SECRET not in json.dumps(kept), path
        assert redacted_config(kept, with_deepspeed=True) == kept, path


def test_settings_of_the_training_stay_readable():
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "betas": [0.9, 0.99]}},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}, "reduce_bucket_size": "auto"},
        "bfloat16": {"enabled": True},
    }
    assert redacted_config({**config, "pin": 1234}, with_deepspeed=True) == config


@pytest.mark.parametrize(
    ("path", "shown_as"),
    [
        ("optimizer.params.mode", ["optimizer.params.others"]),
        ("optimizer.type", ["optimizer.type"]),
        ("pipeline.partition", ["pipeline"]),
        ("wandb.project", []),
        ("comet.api_key", []),
        ("zero_optimization.offload_param.nvme_path", []),
        ("hub_token", []),
    ],
)
def test_a_hidden_value_is_compared_only_where_it_can_change_the_training(path, shown_as):
    one, other = (redacted_config(nested(path, value), with_deepspeed=True) for value in ("this", "that"))
    assert list(differing_keys(one, other)) == shown_as and (one == other) == (not shown_as)


@pytest.mark.parametrize("url", URLS)
def test_a_sentence_keeps_only_its_plain_paths(url):
    text = redacted_texts({"findings": [f"ZeRO-1/2 has read {url}, and /data/run-2/a.json."]})
    assert text == {"findings": ["ZeRO-1/2 has read hidden and /data/run-2/a.json."]}


def test_a_real_run_leaves_none(tmp_path):
    folder = tmp_path / f"me:{SECRET}@host"
    config = {"hub_token": SECRET, "comet": {"api_key": SECRET}, "wandb": {"project": URLS[0]}}

    def work():
        ds_gradfix.apply(journal=folder)
        (engine := train(Case(stage=2, steps=1, ranks=1, config=config)).engine).save_checkpoint(str(folder), "tag")
        (folder / "tag" / "ds_gradfix.json").write_text("{")
        engine.load_checkpoint(str(folder))

    on_ranks(work, ranks=1)
    records = lines_of(folder)
    assert {"start", "resume", "warning"} <= {each["type"] for each in records} and SECRET not in json.dumps(records)


def test_diff_names_the_keys_and_no_value_of_an_older_journal(tmp_path, capsys):
    start, *rest = lines_of(VERSION_1)
    config = {**start["config"], SECRET: 1, "optimizer": {"params": {SECRET: SECRET}}, "gradient_clipping": 2}
    write_journal(tmp_path / "engine-1.jsonl", [{**start, "config": config}, *rest])
    text = command(capsys, "diff", VERSION_1, tmp_path)[1]
    assert "The configs differ in gradient_clipping, optimizer." in text and SECRET not in text
