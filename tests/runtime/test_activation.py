"""DS_GRADFIX turns the plugin on, through the installed start-up hook and the real launchers."""

import json
import sys
from pathlib import Path

import pytest
from helpers import CPU, free_port, run_command, run_python

SCRIPT = Path(__file__).with_name("unchanged_script.py")
HEAVY = "import sys; print(sorted({'torch', 'wrapt', 'deepspeed', 'packaging', 'ds_gradfix'} & set(sys.modules)))"
IS_PATCHED = "import deepspeed; print('gradfix' in deepspeed.DeepSpeedEngine.backward.__code__.co_filename)"


def test_start_up_loads_only_the_trigger():
    code = "import sys; print(sorted(name for name in sys.modules if name.startswith('ds_gradfix.')))"
    assert run_python(code, DS_GRADFIX="1").stdout == "['ds_gradfix.startup', 'ds_gradfix.version']\n"


def test_start_up_imports_nothing_heavy():
    assert run_python(HEAVY).stdout == "[]\n"
    assert run_python(HEAVY, DS_GRADFIX="1").stdout == "['ds_gradfix']\n"


@pytest.mark.long
@pytest.mark.parametrize(
    ("before", "variable", "expected"),
    [
        ("", "0", False),
        ("import ds_gradfix; ds_gradfix.apply()", "", True),
        ("import ds_gradfix; ds_gradfix.apply(); ds_gradfix.unapply()", "", False),
        ("import ds_gradfix; ds_gradfix.unapply()", "1", False),
        # transformers and accelerate look for it before they import it.
        ("import importlib.util; importlib.util.find_spec('deepspeed')", "true", True),
        # This is what happens where no .pth file has run.
        ("import os, deepspeed; os.environ['DS_GRADFIX'] = '1'; import ds_gradfix", "", True),
    ],
)
def test_orders_of_import(before, variable, expected):
    assert run_python(f"{before}\n{IS_PATCHED}", DS_GRADFIX=variable, **CPU).stdout.split()[-1] == str(expected)


def test_a_wrong_variable_spares_the_import_and_stops_the_engine():
    code = "import deepspeed; print('imported'); deepspeed.DeepSpeedEngine(None, None)"
    done = run_command(sys.executable, "-c", code, DS_GRADFIX="1", DS_GRADFIX_DISABLE="nonfinite", **CPU)
    assert "imported" in done.stdout
    assert done.returncode == 1 and "Did you mean nonfinite-skip?" in done.stderr


@pytest.mark.parametrize(
    "launcher",
    [
        "deepspeed --num_accelerators 2 --master_addr 127.0.0.1 --master_port {port}",
        "torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}",
        "accelerate launch --use_deepspeed --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}",
    ],
    ids=lambda launcher: launcher.split()[0],
)
@pytest.mark.slow
def test_launchers_activate_an_unchanged_script(launcher, tmp_path):
    done = run_command(*launcher.format(port=free_port()).split(), SCRIPT, cwd=tmp_path, DS_GRADFIX="1", **CPU)
    assert done.returncode == 0, done.stderr
    assert "rank 0 of 2 skipped 1" in done.stdout and "rank 1 of 2 skipped 1" in done.stdout
    assert done.stderr.count("(post-clip-norm)") == 1


def test_the_multi_node_launcher_forwards_the_variables(tmp_path):
    """The stand-in for pdsh only prints the command that it would run on the other hosts."""
    pdsh = tmp_path / "pdsh"
    pdsh.write_text('#!/bin/sh\necho "remote: $@"\n')
    pdsh.chmod(0o755)
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    options = ["--hostfile", "hosts", "--no_ssh_check", "--master_addr", "127.0.0.1", SCRIPT]
    command = ["sh", "-c", 'PATH="$PWD:$PATH" exec deepspeed "$@"', "sh", *options]
    done = run_command(*command, cwd=tmp_path, DS_GRADFIX="1", DS_GRADFIX_DISABLE="init-step:fp32-clip", **CPU)
    (remote,) = [line.replace('"', "") for line in done.stdout.splitlines() if line.startswith("remote:")]
    assert "export DS_GRADFIX=1;" in remote and "export DS_GRADFIX_DISABLE=init-step:fp32-clip;" in remote


def test_status_command(release):
    report = json.loads(
        run_command("ds-gradfix", "status", "--json", DS_GRADFIX="1", DS_GRADFIX_DISABLE="init-step").stdout
    )
    assert (report["deepspeed"], report["applied"]) == (release, True)
    assert report["patches"]["init-step"]["state"] == "disabled"
    assert report["patches"]["nonfinite-skip"]["state"] == "pending"
    assert "off (call ds_gradfix.apply()" in run_command(sys.executable, "-m", "ds_gradfix", "status").stdout
    wrong = run_command("ds-gradfix", "status", DS_GRADFIX_STRICT="maybe")
    assert wrong.returncode == 2 and "DS_GRADFIX_STRICT is 'maybe'" in wrong.stderr
