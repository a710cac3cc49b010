"""Makes a virtual environment for each front end. It sees this one's packages after its own, so torch is shared."""

from __future__ import annotations

import site
import subprocess
import venv
from pathlib import Path

from maintenance.releases import cache_folder

from ds_gradfix.errors import GradfixError

# The first string is installed without its dependencies, which include GPU kernels and web servers. The second holds
# those that training needs.
REQUIREMENTS = {
    "llama-factory": (
        "llamafactory==0.9.5",
        "transformers==4.57.6 accelerate==1.11.0 peft==0.18.1 trl==0.24.0 datasets==4.0.0 torchdata==0.11.0 "
        "tyro==0.8.14 av==16.0.0 fire omegaconf scipy sentencepiece tiktoken protobuf",
    ),
    "ms-swift": (
        "ms-swift==4.6.0",
        "transformers==5.5.4 accelerate==1.13.0 peft==0.18.1 trl==0.29.1 datasets==4.8.4 modelscope addict attrdict "
        "binpacking dacite fastapi json-repair nltk openai rouge scipy sentencepiece simplejson tensorboard tiktoken "
        "uvicorn zstandard importlib-metadata kernels==0.12.1",
    ),
    "axolotl": (
        "axolotl==0.19.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6 bitsandbytes==0.50.2",
        "transformers==5.16.1 accelerate==1.13.0 peft==0.20.0 trl==1.9.0 datasets==4.8.4 addict fire colorama numba "
        "art python-dotenv posthog==6.7.11 fastcore scipy sentencepiece tensorboard mistral-common==1.11.5 "
        "kernels==0.16.0 torchao==0.17.0 triton wandb evaluate",
    ),
    "openrlhf": (
        "openrlhf==0.11.2 bitsandbytes==0.50.2",
        "transformers==5.15.0 peft==0.20.0 torchdata==0.11.0 jsonlines pylatexenc tensorboard",
    ),
}


def python_for(name: str) -> Path:
    """Installs the environment on first use."""
    folder = cache_folder() / "front_ends" / name
    python, done, wanted = folder / "bin" / "python", folder / "installed", repr(REQUIREMENTS[name])
    if done.exists() and done.read_text() == wanted:
        return python
    venv.create(folder, symlinks=True)
    (own,) = folder.glob("lib/*/site-packages")
    (own / "shared.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    alone, with_dependencies = REQUIREMENTS[name]
    for arguments in (with_dependencies.split(), ["--no-deps", *alone.split()]):
        command = [python, "-m", "pip", "install", "--no-compile", *arguments]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise GradfixError("\n  ".join([f"Could not install {name}:", *result.stderr[-1500:].splitlines()]))
    done.write_text(wanted)
    return python
