"""One rank of a front end's run. The plugin comes in through DS_GRADFIX=1, as it does for a user."""

from __future__ import annotations

import importlib.metadata
import math
import os
import sys
from pathlib import Path
from typing import Any

from .recipes import RECIPES
from .workspace import write_workspace

BAD_STEP = 2


def spoil_one_step() -> None:
    """Puts a NaN into one gradient on rank 1, in whichever engine trains."""
    import deepspeed

    original = deepspeed.initialize

    def initialize(*args: Any, **kwargs: Any) -> Any:
        engine, *others = original(*args, **kwargs)
        trainable = [param for param in engine.module.parameters() if param.requires_grad]
        if trainable and engine.global_rank == 1:
            trainable[-1].register_hook(lambda grad: grad * math.nan if engine.global_steps == BAD_STEP - 1 else grad)
        return engine, *others

    deepspeed.initialize = initialize


def main(name: str, folder: str, phase: str) -> None:
    _, distribution, start = RECIPES[name]
    if phase == "prepare":
        write_workspace(Path(folder))
        libraries = (distribution, "transformers", "accelerate", "deepspeed")
        return print(", ".join(f"{each} {importlib.metadata.version(each)}" for each in libraries))
    from ds_gradfix.verify.frameworks.trial import stand_in_for_cpu_adam
    from ds_gradfix.verify.harness.cpu import prepare_cpu

    prepare_cpu()
    import deepspeed

    deepspeed.init_distributed("gloo")
    stand_in_for_cpu_adam()
    spoil_one_step()
    start(Path(folder), phase == "resume")
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can abort a process that ends with its group open.


if __name__ == "__main__":
    main(*sys.argv[1:])
