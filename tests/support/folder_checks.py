"""Runs `ds-gradfix check` on folders."""

import contextlib
import io
import json
import sys

from helpers import run_command

from ds_gradfix.cli import main

# VmHWM counts resident pages of mapped files too, and unlike ru_maxrss it starts anew with each program.
_MEASURED = """
import pathlib, re, sys
from ds_gradfix.cli import main
code = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1], file=sys.stderr)
sys.exit(code)
"""


def check_text(*arguments):
    """Returns the exit code, and both streams with single spaces."""
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        code = main(["check", *map(str, arguments)])
    return code, " ".join(output.getvalue().split())


def check(*arguments):
    """Returns the exit code, and the evidence with each list of remarks as the tensors by kind."""
    with contextlib.redirect_stdout(output := io.StringIO()):
        code = main(["check", *map(str, arguments), "--json"])
    report = json.loads(output.getvalue())
    assert report["ok"] == (code == 0)
    evidence = {**report["evidence"], "past_run": report["past_run"]}
    for key in ("findings", "not_checked"):
        evidence[key] = {}
        for each in report["evidence"][key]:
            evidence[key].setdefault(each["kind"], set()).update(each["tensors"])
    return code, evidence


def check_in_own_process(*arguments):
    """Returns the exit code, the output, and the peak of resident memory in MiB."""
    done = run_command(sys.executable, "-c", _MEASURED, "check", *arguments, seconds=600)
    return done.returncode, done.stdout + done.stderr, int(done.stderr.split()[-1]) // 1024
