import functools
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from maintenance.results import MatrixTarget, read_results
from maintenance.stacks import Stack

import ds_gradfix
from ds_gradfix.runtime.status import installed_libraries, installed_release
from ds_gradfix.verify.harness.outcome import LOUD, Outcome, failed_outcome
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(sys.executable).parent
CPU = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "LOCAL_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@functools.cache
def recorded_crashes():
    """The scenarios that crash or hang on the installed versions with and without the plugin, by stored results."""
    release, stack = installed_release(), installed_libraries()
    targets = (
        MatrixTarget(release),
        MatrixTarget(release, Stack(stack.transformers, stack.accelerate, release, peft="")),
    )
    return {name for target in targets for name, row in read_results(target).items() if row.patched in LOUD}


def on_ranks(work, *args, ranks=2, seconds=60):
    """Returns rank 0's result. The ranks are fresh processes, so whatever `work` patches is gone afterwards."""
    return run_ranks(work, *args, ranks=ranks, seconds=seconds)[0]


def outcome_of(run, *args):
    try:
        run(*args)
    except RanksFailed as failure:
        return failed_outcome(failure)
    return Outcome()


def build(case, **options):
    from ds_gradfix.verify.replay.trainee import Trainee

    return Trainee(case, **options)


def train(case, **options):
    trainee = build(case, **options)
    for step in range(case.steps):
        trainee.step(step)
    return trainee


def as_a_fork(function, library="deepspeed"):
    """The same function, as if it stood in that library. The audit does not judge what a script has replaced."""
    return eval(
        "lambda *args, **kwargs: function(*args, **kwargs)", {"__name__": f"{library}.fork", "function": function}
    )


def run_command(*command, seconds=120, cwd=ROOT, **variables):
    """Ends the command's whole process group if it overruns."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}", **variables}
    with subprocess.Popen([*map(str, command)], cwd=cwd, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def run_python(code, **variables):
    done = run_command(sys.executable, "-c", code, **variables)
    assert done.returncode == 0, done.stderr
    return done


def all_warnings(work, *args, ranks=2, settings=None):
    """What the plugin warns of on any rank while `work` runs."""

    def watched():
        ds_gradfix.apply(**settings or {})
        with captured_messages() as warnings:
            work(*args)
        return warnings

    return [text for texts in run_ranks(watched, ranks=ranks, seconds=120) for text in texts]


def stop_of(work, name, ranks=2, **settings):
    """Returns the text of the stop with this name, which every rank must raise."""

    def stopped():
        ds_gradfix.apply(**settings)
        with pytest.raises(ds_gradfix.GradfixError, match=f"set disable={name}") as raised:
            work()
        return str(raised.value)

    return run_ranks(stopped, ranks=ranks, seconds=120)[0]


def warnings_of(case, settings=None, **options):
    return all_warnings(lambda: train(case, **options), ranks=case.ranks, settings=settings)


def stayed_finite(training):
    """Takes a TrainingResult of the stream checker."""
    return all(math.isfinite(value) for values in (training.losses, *training.weights.values()) for value in values)
