"""Every way of installing, into an environment of its own and used from outside the checkout."""

import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, run_command

SOURCES = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "ds_gradfix_startup.pth")


def succeed(*command, **options):
    done = run_command(*command, seconds=300, PYTHONDONTWRITEBYTECODE="1", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "ds_gradfix", source / "ds_gradfix", ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCES:
        shutil.copy(ROOT / name, source)
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        succeed("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=source)
    succeed(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return {
        "wheel": list(source.glob("dist/*.whl")),
        "sdist": list(source.glob("dist/*.tar.gz")),
        "git": [f"git+{source.as_uri()}"],
        "editable": ["--editable", source],
    }


def test_the_wheel_has_none_of_the_maintainers_tools(targets):
    stems = {Path(name).stem for name in zipfile.ZipFile(*targets["wheel"]).namelist()}
    assert "proofs" in stems and not stems & {"matrix", "search", "releases", "wide_matmul", "shrinking"}


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "editable"])
@pytest.mark.slow
def test_install_activate_verify_and_uninstall(way, targets, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python, (packages,) = home / "bin" / "python", home.glob("lib/*/site-packages")
    # This borrows torch and DeepSpeed. Python does not run the .pth files in a folder that is added this way.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    before = set(home.rglob("*"))

    pip = (python, "-m", "pip", "--disable-pip-version-check")
    succeed(*pip, "install", "--no-deps", "--no-build-isolation", "--ignore-installed", *targets[way], cwd=tmp_path)
    where = succeed(python, "-c", "import sys; print(sys.modules['ds_gradfix'].__file__)", cwd=tmp_path, DS_GRADFIX="1")
    assert where.startswith(str(targets[way][1] if way == "editable" else packages))
    (tmp_path / "config.json").write_text('{"gradient_clipping": 1}')
    assert "post-clip-norm" in succeed(home / "bin" / "ds-gradfix", "check", "config.json", cwd=tmp_path)
    verify = ("verify", "--cpu", "--only", "plain-unclipped-inf")
    assert "stock fails 1 and patched fails 0" in succeed(home / "bin" / "ds-gradfix", *verify, cwd=tmp_path)

    succeed(*pip, "uninstall", "--yes", "ds_gradfix", cwd=tmp_path)
    assert set(home.rglob("*")) == before
