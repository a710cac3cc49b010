"""Makes universal checkpoints, and the engines that can load them."""

import sys
from pathlib import Path
from typing import Any

from ...compat.hooks.call import positional_names
from ...utils.lazy import torch
from ...utils.shadow import shadowed
from .case import Case

TAG, UNIVERSAL_TAG = "saved", "universal"


def save_universal(engine: Any, folder: Path) -> None:
    """Saves, and converts with DeepSpeed's own tool. That expects two entries in the client state."""
    from deepspeed.checkpoint import ds_to_universal as converter

    expected = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}, "iteration": engine.global_steps}
    engine.save_checkpoint(str(folder), TAG, client_state=expected)
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        folders = [f"--input_folder={folder / TAG}", f"--output_folder={folder / UNIVERSAL_TAG}"]
        with shadowed(sys, argv=["ds_to_universal", *folders, "--num_extract_workers=1", "--num_merge_workers=1"]):
            if positional_names(converter.main):
                converter.main(converter.parse_arguments())
            else:  # Older releases parse the arguments inside main().
                converter.main()
    torch.distributed.barrier()


def mpu_for(case: Case) -> Any:
    """Older releases load a universal checkpoint only if the engine has an `mpu` object."""
    from .splitting import TensorParallelGroups

    return TensorParallelGroups(1) if case.load == "universal" else None
