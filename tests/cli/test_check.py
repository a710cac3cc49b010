"""What `ds-gradfix check` finds in a config, and how it says so."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_gradfix.cli import main
from ds_gradfix.compat.config_keys import known_keys
from ds_gradfix.configs.conditions import Conditions
from ds_gradfix.configs.possible_runs import possible_runs
from ds_gradfix.patches import Affected, Patch
from ds_gradfix.run_info import Family

BASE = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": {"stage": 2}}
AUTO = {"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}, "gradient_accumulation_steps": "auto"}
NO_ZERO = {"zero_optimization": {"stage": 0}}


def patch(name="sample", needed=lambda run: True, **fields):
    return Patch(name, "It goes wrong.", (Affected((">=0.13.0",), "some runs", needed),), **fields)


@pytest.fixture
def use_patches(monkeypatch):
    def use_patches(*patches):
        monkeypatch.setattr("ds_gradfix.plan.PATCHES", patches)
        monkeypatch.setattr("ds_gradfix.configs.defects.CRASHES", ())
        monkeypatch.setattr("ds_gradfix.runtime.lifecycle.PATCH_NAMES", [each.name for each in patches])

    return use_patches


@pytest.fixture
def run(tmp_path, capsys):
    def run(changes, *options, release="0.18.9"):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({key: value for key, value in {**BASE, **changes}.items() if value is not ...}))
        code = main(["check", str(path), *(["--deepspeed", release] if release else []), *options])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def check(run):
    def check(changes, *options, release="0.18.9"):
        code, output = run(changes, "--json", *options, release=release)
        report = json.loads(output)
        assert code == (0 if report["ok"] else 1)
        return report

    return check


def test_a_real_defect_follows_release_and_config(check):
    def found(changes, release):
        defects = check({**NO_ZERO, **changes}, release=release)["defects"]
        return [each["condition"] for each in defects if each["name"] == "fp16-early-return"]

    fp16, adam = {"fp16": {"enabled": True}}, {"optimizer": {"type": "Adam"}}
    assert found({**fp16, **adam}, "0.17.6") == [""]
    assert found({**fp16, **adam}, "0.18.2") == []
    assert found(adam, "0.17.6") == []
    assert found(AUTO, "0.17.6") == ["fp16 and FusedAdam"]


@pytest.mark.parametrize(
    ("stage", "quantized", "expected"),
    [(3, True, {"quantized-edits": False}), (3, False, {"weight-edits": True}), (2, True, {"weight-edits": True})],
)
def test_no_repair_of_edits_is_claimed_for_quantized_weights(check, stage, quantized, expected):
    report = check({"zero_optimization": {"stage": stage, "zero_quantized_weights": quantized}})
    assert {each["name"]: each["repaired"] for each in report["defects"] if "-edits" in each["name"]} == expected
    assert report["ok"]


@pytest.mark.parametrize(
    ("changes", "needed", "condition"),
    [
        (AUTO, lambda run: run.family is Family.ZERO12, ""),
        (AUTO, lambda run: run.precision != "fp16", "bf16 or fp32"),
        (AUTO, lambda run: run.accumulation_steps > 1, "gradient accumulation"),
        (
            AUTO,
            lambda run: run.accumulation_steps > 2 and run.dynamic_loss_scale,
            "fp16 and more than 2 accumulation steps",
        ),
        ({**AUTO, **NO_ZERO}, lambda run: run.precision == "fp16" or run.pipeline, "fp16, or with a pipeline"),
        ({"train_batch_size": 8}, lambda run: run.accumulation_steps > 1, "gradient accumulation"),
        ({"gradient_clipping": "auto"}, lambda run: run.clipping, "clipping"),
        ({"zero_optimization": {"stage": "auto"}}, lambda run: run.family is Family.ZERO12, "ZeRO-1/2"),
        ({}, lambda run: run.moe, "DeepSpeed's MoE layers"),
        ({"tensor_parallel": {"autotp_size": 2}}, lambda run: run.tensor_parallel, ""),
        ({}, lambda run: run.pipeline, None),
        ({"train_batch_size": 1}, lambda run: run.accumulation_steps > 1, None),
        ({**AUTO, "bf16": {"enabled": True}}, lambda run: run.precision != "bf16", None),
    ],
)
def test_what_is_open_becomes_a_condition(check, use_patches, changes, needed, condition):
    use_patches(patch(needed=needed))
    found = [(each["condition"], each["certain"]) for each in check(changes)["defects"]]
    assert found == ([] if condition is None else [(condition, not condition)])


OPEN = possible_runs({**BASE, **AUTO, **NO_ZERO}, "0.18.9")


@given(st.sets(st.integers(0, len(OPEN) - 1), min_size=1), st.booleans())
def test_a_condition_holds_exactly_the_runs_that_meet_the_defect(chosen, invert):
    hits = [index for index in range(len(OPEN)) if (index in chosen) != invert]
    cases = Conditions(OPEN).cases(hits)
    described = [
        index
        for index, each in enumerate(OPEN)
        if any(all(each.assumed[fact] in values for fact, values in case.items()) for case in cases)
    ]
    assert described == hits


def test_exit_code_tells_repaired_from_not(run, use_patches):
    unrepaired = patch(workaround="Use stage 1.")
    for each, code, words in [
        (patch(needed=lambda run: False), 0, "Without the plugin: no known defect in an ordinary run."),
        (patch(precondition="it rains"), 0, "It goes wrong. Only if it rains. Repaired."),
        (unrepaired, 1, "It goes wrong. NOT repaired. Use stage 1."),
        (patch(needed=lambda run: run.moe, workaround="Use stage 1."), 0, "MoE layers. NOT repaired"),
    ]:
        use_patches(each)
        result = run({}, "--verbose")
        assert result[0] == code
        assert words in result[1]


@pytest.mark.parametrize(
    ("transformers", "accelerate", "expected"),
    [
        ("4.47.1", "1.2.1", {"double-division": "Trainer", "short-window": "Trainer", "resume-schedule": "Trainer"}),
        ("4.52.4", "1.8.0", {"resume-schedule": "Trainer"}),
        ("5.1.0", "1.12.0", {"resume-schedule": "an accelerate loop", "trainer-prepare": "Trainer"}),
    ],
)
def test_the_defects_of_the_library_versions_are_listed(transformers, accelerate, expected, capsys):
    config = {
        "gradient_accumulation_steps": 4,
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    }
    main(["check", json.dumps(config), "--json", "--transformers", transformers, "--accelerate", accelerate])
    found = [each for each in json.loads(capsys.readouterr().out)["defects"] if "the run uses" in each["occasion"]]
    preconditions = {each["name"]: each["occasion"] for each in found if each["name"] != "gas-scaling"}
    of_own_loops = {"early-update", "two-counts", *(["accelerate-count"] if accelerate != "1.2.1" else [])}
    assert set(preconditions) == {*expected, *of_own_loops}
    assert all(preconditions[name].startswith(f"the run uses {first}") for name, first in expected.items())


def test_an_unreadable_version_is_refused(capsys):
    assert main(["check", "{}", "--accelerate", "new"]) == 2
    assert "'new' is not a version of accelerate" in capsys.readouterr().err


def test_settings_are_honoured(check, run, use_patches, monkeypatch):
    use_patches(patch(), patch("elsewhere", lambda run: False), patch("risky", harmless=False))
    monkeypatch.setenv("DS_GRADFIX_DISABLE", "sample,elsewhere")
    report = check({})
    assert [(each["name"], each["repaired"]) for each in report["defects"]] == [("sample", False), ("risky", True)]
    assert "DS_GRADFIX_DISABLE" in report["defects"][0]["remedy"]

    monkeypatch.delenv("DS_GRADFIX_DISABLE")
    untested = check({}, release="0.99.0")
    assert not untested["ok"]
    assert "has not been tested" in untested["notes"][0]
    monkeypatch.setenv("DS_GRADFIX_ENABLE", "risky")
    assert check({}, release="0.99.0")["ok"]
    monkeypatch.setenv("DS_GRADFIX_ENABLE", "riksy")
    assert run({})[0] == 2


def test_certain_findings_come_first(run, use_patches):
    use_patches(
        patch("p-moe", lambda run: run.moe), patch("p-open", lambda run: run.precision == "bf16"), patch("p-sure")
    )
    output = run(AUTO)[1]
    assert output.index("p-sure") < output.index("p-open") < output.index("p-moe")


def onebit(name="OneBitAdam", **params):
    scheduler = {"params": {"total_num_steps": 1000}}
    return {**NO_ZERO, "fp16": {"enabled": True}, "optimizer": {"type": name, "params": params}, "scheduler": scheduler}


@pytest.mark.parametrize(
    ("changes", "release", "kind", "words"),
    [
        ({"steps_per_prnt": 1}, "0.18.9", "misspelt-key", "ignores this key. Did you mean steps_per_print?"),
        ({"grad_clip": 1}, "0.18.9", "misspelt-key", "gradient_clipping"),
        ({"bp16": {}}, "0.18.9", "misspelt-key", "16?"),
        (
            {"zero_optimization": {"overlap_com": True}},
            "0.18.9",
            "misspelt-key",
            "refuses this key. Did you mean overlap_comm?",
        ),
        ({"zero_optimization": {"offload_param": {"Device": "cpu"}}}, "0.18.9", "misspelt-key", "device"),
        ({"fp16": {"enable": True}}, "0.15.4", "misspelt-key", "ignores this key. Did you mean enabled?"),
        ({"zero_optimization": {"xyz": 1}}, "0.18.9", "unknown-key", "refuses"),
        ({"overlap_comm": True}, "0.18.9", "misplaced-key", "in zero_optimization"),
        ({"optimizer": {"type": "AdamW."}}, "0.18.9", "misspelt-value", "Did you mean AdamW?"),
        ({"gradient_clipping": "1,0"}, "0.18.9", "non-numeric-clipping", '"1,0" is not a number'),
        ({"gradient_clipping": True}, "0.18.9", "non-numeric-clipping", "true is not a number"),
        ({"gradient_clipping": None}, "0.18.9", "non-numeric-clipping", "null is not a number"),
        ({"max_grad_norm": 0.3}, "0.18.9", "max-grad-norm", "ignores"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "0.18.9", "max-grad-norm", "refuses"),
        (onebit(freeze_step=149), "0.18.9", "early-freeze", "at least 150"),
        (onebit("ZeroOneAdam", var_freeze_step=10), "0.18.9", "early-freeze", "at least 150"),
        ({"optimizer": {"type": "OneBitLamb"}}, "0.18.9", "refused", "do not work with ZeRO"),
        (onebit(), "0.19.7", "refused", "removed after 0.19.6"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "0.18.9", "refused", "both enabled"),
        ({"zero_optimization": {"stage": 2, "zenflow": {}}}, "0.18.9", "not-covered", "ZenFlow"),
    ],
)
def test_mistakes(check, changes, release, kind, words):
    report = check(changes, release=release)
    (mistake,) = report["mistakes"]
    assert (mistake["kind"], report["ok"]) == (kind, False)
    assert words in mistake["message"]


@pytest.mark.parametrize(
    "changes",
    [
        onebit(freeze_step=150),
        {**onebit(freeze_step=1), "scheduler": ...},
        {"gradient_clipping": "auto", "_comment": "mine", "my_script_option": 1},
        {"gradient_clipping": "0.5", "optimizer": {"type": "NAdam", "params": {"anything": 1}}},
    ],
)
def test_look_alikes_are_no_mistakes(check, changes):
    assert check(changes)["mistakes"] == []


def test_steps_can_be_given(check):
    assert "at least 1500" in check(onebit(freeze_step=150), "--steps", "10000")["mistakes"][0]["message"]


@pytest.mark.parametrize(("release", "words"), [("0.19.2", "does not clip"), ("0.19.3", "clips at 1.0")])
def test_missing_clip_limit_names_the_default(check, use_patches, release, words):
    use_patches()
    report = check({"gradient_clipping": ...}, release=release)
    assert words in report["mistakes"][0]["message"]
    assert report["ok"]


def test_a_key_of_another_release_is_only_a_note(check):
    newer = {key: "auto" for key, releases in known_keys("zero_optimization").items() if releases}
    report = check({"zero_optimization": {"stage": 2, **newer}}, release="0.12.3")
    assert report["mistakes"] == []
    assert "use_multi_rank_bucket_allreduce (>=0.12.4)" in report["notes"][-1]


def test_misspelt_key_in_accelerate_yaml(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("deepspeed_config:\n  zero_stag: 3\n")
    assert main(["check", str(tmp_path / "a.yaml")]) == 1
    assert "Did you mean zero_stage?" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["overlap_comm", "use_multi_rank_bucket_allreduce", "contiguous_gradients"])
def test_workarounds_are_noted_while_the_patch_replaces_them(check, use_patches, monkeypatch, key):
    use_patches(patch("overlap-comm", lambda run: run.overlap_comm))
    report = check({"zero_optimization": {"stage": 2, key: False}})
    assert report["ok"]
    assert report["notes"][0].startswith(f"{key}=false") and "No real GPU has confirmed" in report["notes"][0]
    assert check({"zero_optimization": {"stage": 3, key: False}})["notes"] == []
    monkeypatch.setenv("DS_GRADFIX_DISABLE", "overlap-comm")
    assert check({"zero_optimization": {"stage": 2, key: False}})["notes"] == []


def test_text_from_the_file_stays_inert(run):
    nasty = "\x1b[2J\x9b\u202e\n\ud800"
    for changes in [{nasty: 1, "gradient_clipping": nasty}, {"zero_optimization": {nasty: "1"}}, {"fp16": nasty}]:
        output = run(changes)[1]
        assert "[2J" in output
        assert output.replace("\n", "").isprintable()


def test_release_defaults_to_the_installed_one(check, run, release, monkeypatch):
    assert check({}, release=None)["deepspeed"] == release
    assert check({}, release="v0.18")["deepspeed"] == "0.18.0"
    monkeypatch.setattr("ds_gradfix.cli.check.installed_release", lambda: None)
    for asked, words in [(None, "not installed"), ("latest", "not a DeepSpeed release"), ("0.9.5", "too old")]:
        code, output = run({}, release=asked)
        assert code == 2
        assert words in output


def test_check_imports_nothing_heavy():
    script = """
import sys
from ds_gradfix.cli import main
main(["check", "-"])
print(sorted({"torch", "deepspeed", "transformers", "accelerate", "numpy", "pydantic"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(BASE), capture_output=True, text=True)
    assert done.stdout.startswith("standard input on DeepSpeed")
    assert done.stdout.endswith("\n[]\n")
