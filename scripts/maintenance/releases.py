"""Keeps DeepSpeed releases side by side in a cache, and selects one for this process."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ds_gradfix import versions
from ds_gradfix.errors import GradfixError

OLD_RELEASES = ("0.15.4", "0.18.9", "0.17.6", "0.13.5")  # CI tests these, and starts them in this order.
PINNED = (*sorted(OLD_RELEASES, key=Version), "0.20.4")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds_gradfix"


def install_release(release: str) -> Path:
    """Returns the folder that holds this release without its dependencies, and installs it on first use."""
    try:
        Version(release)
    except InvalidVersion:
        raise GradfixError(f"{release!r} is not a DeepSpeed release. Give one like {PINNED[-1]}.") from None
    return install_aside(cache_folder() / "releases" / release, f"deepspeed=={release}")


def install_aside(folder: Path, *requirements: str, with_dependencies: bool = False) -> Path:
    """Installs the requirements into a folder of their own, unless that exists."""
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    # With DS_ACCELERATOR=cpu, old releases ask for Intel's extensions while they install.
    environment = {key: value for key, value in os.environ.items() if key not in ("DS_ACCELERATOR", "PYTHONPATH")}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        target = Path(scratch) / folder.name
        command = [sys.executable, "-m", "pip", "install", "--no-compile", "--no-build-isolation", f"--target={target}"]
        command += [] if with_dependencies else ["--no-deps"]
        done = subprocess.run([*command, *requirements], env=environment, capture_output=True, text=True)
        if done.returncode:
            lines = [f"Could not install {' '.join(requirements)}:", *done.stderr[-1500:].splitlines()]
            raise GradfixError("\n  ".join(lines))
        if not folder.is_dir():
            target.rename(folder)  # With one move, an interrupted install is never taken for a whole one.
    return folder


def use_release(release: str) -> None:
    """Makes `import deepspeed` find this release, here and in child processes."""
    if "deepspeed" in sys.modules:
        raise GradfixError("A release must be chosen before deepspeed is imported.")
    put_first_on_path(install_release(release))


def count_as_tested(release: str) -> None:
    """Makes the plugin treat this release as it will once it is listed, in this process and in its forked ranks."""
    listed = tuple(sorted({*versions.tested_releases(), release}, key=Version))
    versions.tested_releases = lambda: listed
    versions.may_be_within.cache_clear()


def put_first_on_path(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def one_reduce_per_rank(release: str) -> dict[str, bool]:
    """Returns the ZeRO option that reduces to each rank in turn. The oldest release always does, and refuses it."""
    return {"use_multi_rank_bucket_allreduce": False} if versions.within(release, ">=0.12.4") else {}
