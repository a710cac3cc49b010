"""`ds-gradfix verify`, as a user runs it."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from helpers import SCRIPTS, run_command, run_python
from maintenance.releases import install_release

from ds_gradfix.verify.harness.outcome import Outcome, Problem
from ds_gradfix.verify.own_config import ScaledConfig
from ds_gradfix.verify.proofs import prove
from ds_gradfix.verify.scenarios import SCENARIOS

TRAINER_CONFIG = """{
  // as kept beside a Trainer script
  "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"},
  "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}, "reduce_bucket_size": 5e8},
  "gradient_accumulation_steps": 16, "gradient_clipping": 1.0, "flops_profiler": {"enabled": true},
}"""


def verify(folder, *arguments, **variables):
    return run_command("ds-gradfix", "verify", *arguments, cwd=folder, seconds=300, TMPDIR=str(folder), **variables)


@pytest.mark.long
def test_the_table_shows_stock_wrong_and_patched_right(tmp_path):
    done = verify(tmp_path, "--only", "nonfinite-skip/plain-unclipped", DS_GRADFIX="1")
    assert done.returncode == 0, done.stderr
    (row,) = [line for line in done.stdout.splitlines() if line.startswith("nonfinite-skip")]
    assert "right: within" in row and "wrong: step 2" in row
    assert done.stdout.startswith("DeepSpeed") and done.stdout.endswith("stock fails 1 and patched fails 0.\n")
    assert "[1/1]" in done.stderr and "\x1b" not in done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_cache_that_is_written_at_exit_is_removed_too(tmp_path):
    code = """
import atexit, os
from ds_gradfix.cli import main
main(["verify", "--cpu", "--only", "no such"])
atexit.register(os.makedirs, os.path.join(os.environ["TRITON_CACHE_DIR"], "table"))"""
    run_python(code, TMPDIR=str(tmp_path))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_a_wrong_patched_run_fails_the_command(tmp_path):
    done = verify(tmp_path, "--cpu", "--json", "--only", "scale-growth/zero1", DS_GRADFIX_DISABLE="scale-growth")
    (scenario,) = json.loads(done.stdout)["scenarios"]
    assert done.returncode == 1 and scenario["patched"]["verdict"] == "wrong" and scenario["patched"]["error"] > 0.4


@pytest.mark.slow
def test_a_crash_that_stock_shares_is_not_the_plugins_and_proves_nothing(tmp_path):
    """On this release, CPU ranks cannot load a universal checkpoint."""
    release = {"PYTHONPATH": str(install_release("0.13.5"))}
    done = verify(tmp_path, "--cpu", "--json", "--only", "buffers", **release)
    rows = {each["name"]: each["could_not_run"] for each in json.loads(done.stdout)["scenarios"]}
    assert done.returncode == 0 and rows["universal-resume/buffers"] and not all(rows.values())
    done = verify(tmp_path, "--cpu", "--only", "universal-resume/buffers", **release)
    assert done.returncode == 2 and "could not run" in done.stdout and "Nothing was proved" in done.stderr


@pytest.mark.long
def test_a_failed_search_for_gpus_is_reported(tmp_path):
    done = verify(tmp_path, "--only", "plain-unclipped-inf", DS_ACCELERATOR="no-such-kind")
    assert done.returncode == 0 and "The search for GPUs failed" in done.stdout and "no-such-kind" in done.stdout


def with_pretended_devices(name, devices, on_device):
    """Real CPU runs of the scenario stand in for those on a device, unless `on_device` gives their outcome."""
    (real,) = [each for each in SCENARIOS if each.id == name]

    class Placed(type(real)):
        def run(self, plugin, device=False):
            return on_device(plugin) if device and on_device else super().run(plugin)

    proofs, notes = prove([Placed(**vars(real))], devices, {}, lambda text: None)
    return [(each.scenario.id, each.on_device, each.stock.verdict, each.failed) for each in proofs], notes


def test_one_gpu_does_not_stand_in_for_a_defect_between_ranks():
    name = "frozen-params/plain-mid-step"
    proofs, _ = with_pretended_devices(name, 1, None)
    assert proofs == [(f"{name}@1-gpu", True, "right", False), (name, False, "wrong", False)]


def test_a_missing_compiler_moves_the_proof_to_the_cpu():
    name, crash = "scale-growth/fused", Outcome([Problem("crash", "MissingCUDAException: CUDA_HOME does not exist")])
    proofs, (note,) = with_pretended_devices(name, 2, lambda plugin: crash)
    assert proofs == [(name, False, "wrong", False)] and "CUDA_HOME" in note and name in note


def test_a_crash_of_the_patched_run_alone_is_a_failure():
    def outcome(plugin):
        return Outcome([Problem("crash", "IndexError" if plugin is None else "TypeError")])

    assert with_pretended_devices("scale-growth/fused", 2, outcome) == (
        [("scale-growth/fused", True, "crash", True)],
        [],
    )


@pytest.mark.long
def test_a_users_config_is_scaled_down_and_the_changes_are_listed(tmp_path):
    (tmp_path / "config.json").write_text(TRAINER_CONFIG)
    done = verify(tmp_path, "--cpu", "--json", "config.json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    verdicts = {each["name"]: (each["stock"]["verdict"], each["patched"]["verdict"]) for each in report["scenarios"]}
    assert verdicts["your config/layer-frozen-later"] == ("wrong", "right") and "your config/healthy" in verdicts
    for change in (
        "3 instead of 16",
        "instead of NVMe",
        "Left out: flops_profiler",
        "precision is left open; taken as bf16",
    ):
        assert any(change in note for note in report["notes"]), change


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, dict(stage=0, precision="fp32")),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": "auto"}}, dict(precision="fp16", scale_window=1)),
        (
            {"fp16": {"enabled": True, "loss_scale": 8}, "optimizer": {"type": "Adam"}},
            dict(scale_window=None, fused=True),
        ),
        ({"zero_optimization": {"stage": 3, "overlap_comm": False}}, dict(stage=3, zero={"overlap_comm": False})),
        ({"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}, dict(autocast="bf16")),
        ({"gradient_clipping": 0, "communication_data_type": "bfp16"}, dict(clip=0, communication_dtype="bf16")),
    ],
)
def test_the_settings_that_matter_are_kept(config, expected):
    case = ScaledConfig(config, "0.20.3").case
    assert {name: getattr(case, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ('{"bf16": ', ["config.json"], "line 1"),
        ('{"zero_optimization": {"stage": "two"}}', ["config.json"], "zero_optimization.stage"),
        ("{}", ["missing.json"], "missing.json"),
        ("{}", ["--only", "no such"], "No scenario"),
    ],
)
def test_unusable_input(tmp_path, content, arguments, cause):
    (tmp_path / "config.json").write_text(content)
    done = verify(tmp_path, "--cpu", *arguments)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_or_file(tmp_path, interrupt):
    options = dict(cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE, text=True)
    options["preexec_fn"] = lambda: signal.signal(interrupt, signal.SIG_DFL)  # A background job inherits it as ignored.
    with subprocess.Popen([SCRIPTS / "ds-gradfix", "verify", "--cpu"], start_new_session=True, **options) as process:
        try:
            assert any(line.startswith("[3/") for line in process.stderr)
            ranks = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, interrupt)  # A terminal signals the whole group too.
            assert process.wait(60) == 130 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert len(ranks) >= 2 and not any(rank.is_running() for rank in ranks)
    assert list(tmp_path.iterdir()) == []
