"""Lists the projects and the areas of their tests, and gets those tests."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from maintenance.releases import cache_folder

from ds_gradfix.errors import GradfixError


class Project(NamedTuple):
    repository: str
    areas: dict[str, tuple[str, ...]]  # patterns below tests/, of which each version has only some


_ENGINE = ("autocast", "data", "ds_config_dict", "ds_initialize", "engine_*", "multi*", "no_sync_*", "pld", "runtime_*")
PROJECTS = {
    "deepspeed": Project(
        "https://github.com/deepspeedai/DeepSpeed",
        {
            "engine": (
                *(f"unit/runtime/test_{name}.py" for name in _ENGINE),
                "unit/runtime/sparse_tensor",
                "unit/v1/test_engine_*.py",
            ),
            "schedulers": ("unit/runtime/test_lr_schedulers.py",),
            "checkpoints": ("unit/checkpoint", "unit/v1/checkpoint"),
            "pipelines": ("unit/pipe", "unit/runtime/pipe", "unit/v1/pipe"),
            "moe": ("unit/moe", "unit/v1/moe"),
            "half-precision": ("unit/runtime/half_precision", "unit/v1/half_precision"),
            "zero": ("unit/runtime/zero", "unit/v1/zero"),
        },
    ),
    "accelerate": Project("https://github.com/huggingface/accelerate", {"accelerator": ("deepspeed",)}),
    "transformers": Project(
        "https://github.com/huggingface/transformers",
        {"trainer": ("deepspeed/test_deepspeed.py", "trainer/distributed/test_trainer_distributed_deepspeed.py")},
    ),
}


def download_tests(name: str, repository: str, version: str) -> Path:
    """Returns the folder `tests` of that version's tag, which the published packages leave out. It is cached."""
    checkout = cache_folder() / "upstream-tests" / "sources" / f"{name}-{version}"
    if not checkout.is_dir():
        checkout.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=checkout.parent) as scratch:
            draft = Path(scratch) / name
            _git("clone", "--depth=1", "--filter=blob:none", "--sparse", f"--branch=v{version}", repository, str(draft))
            _git("-C", str(draft), "sparse-checkout", "set", "tests")
            draft.rename(checkout)  # With one move, an interrupted clone is never taken for a whole one.
    return checkout / "tests"


def _git(*arguments: str) -> None:
    done = subprocess.run(["git", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise GradfixError(f"Could not get the tests. Give a copy of them with --tests.\n{done.stderr.strip()}")


def paths_by_area(project: Project, areas: list[str], tests: Path) -> dict[Path, str]:
    found = {path: area for area in areas for pattern in project.areas[area] for path in sorted(tests.glob(pattern))}
    if missing := [area for area in areas if area not in found.values()]:
        raise GradfixError(f"{tests} has no tests of {', '.join(missing)}. Is it that project's folder `tests`?")
    return found
