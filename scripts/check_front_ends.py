"""Trains a tiny model with each front end on two CPU ranks, through a NaN step and a resume, and reads its output.

The first run installs the front ends into the cache, which takes a few minutes.

examples:
  python scripts/check_front_ends.py
  python scripts/check_front_ends.py axolotl --verbose
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from front_ends.environments import python_for
from front_ends.rank import BAD_STEP
from front_ends.recipes import CANNOT_RESUME, RECIPES

_SECONDS = 400
_VARIABLES = dict(DS_GRADFIX="1", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", LOCAL_SIZE="2", GLOO_SOCKET_IFNAME="lo")
_OFFLINE = dict(HF_HUB_OFFLINE="1", AXOLOTL_DO_NOT_TRACK="1", WANDB_MODE="disabled", USE_HF="1")
# The user must see these texts in each phase.
_EXPECTED = {
    "train": {
        "the start-up block": "(post-clip-norm)",
        "the skipped step": f"Step {BAD_STEP} was skipped",
        "the audit's all-clear": "no fault found",
        "the norm before clipping": "grad_norm_pre_clip",
        "the norm after clipping": "grad_norm_post_clip",
    },
    "resume": {"the resume": "Resumed at step", "the norm before clipping": "grad_norm_pre_clip"},
}


def run(python: Path | str, name: str, folder: str, phase: str) -> tuple[int, str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [python, *(launcher if phase != "prepare" else ()), "-m", "front_ends.rank", name, folder, phase]
    places = {"PYTHONPATH": str(Path(__file__).resolve().parent), "HF_HOME": folder, "MODELSCOPE_CACHE": folder}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
    with subprocess.Popen(command, env={**os.environ, **_VARIABLES, **_OFFLINE, **places}, cwd=folder, **pipes) as job:
        try:
            output = job.communicate(timeout=_SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            output = job.communicate()[0]
    return job.returncode, output


def invalid_json(folder: str) -> list[str]:
    found = []
    for path in Path(folder, "out").rglob("trainer_state.json"):
        json.loads(path.read_text(), parse_constant=lambda word, path=path: found.append(f"{word} in {path.name}"))
    return found


def check(name: str, verbose: bool) -> bool:
    environment = RECIPES[name][0]
    python, problems = python_for(environment) if environment else sys.executable, []
    with tempfile.TemporaryDirectory() as folder:
        versions = run(python, name, folder, "prepare")[1].strip().splitlines()[-1]
        for phase, expected in list(_EXPECTED.items())[: 1 if name in CANNOT_RESUME else 2]:
            code, output = run(python, name, folder, phase)
            if verbose:
                print(output)
            if code:
                problems.append(f"{phase}: exit code {code}")
                break
            problems += [f"{phase}: {what} does not show" for what, text in expected.items() if text not in output]
            if "Audit of step" in output or "Audit of the res" in output:
                problems.append(f"{phase}: a finding of the audit")
        problems += invalid_json(folder)
    print(f"{name} ({versions}): {'; '.join(problems) or 'all is shown'}", flush=True)
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--verbose", action="store_true", help="print what the front ends print")
    options = parser.parse_args()
    if unknown := set(options.names) - set(RECIPES):
        parser.error(f"unknown front end {min(unknown)!r}; choose from {', '.join(RECIPES)}")
    return int(not all([check(name, options.verbose) for name in options.names or RECIPES]))


if __name__ == "__main__":
    sys.exit(main())
