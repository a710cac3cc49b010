"""Runs a function on a group of real ranks, under a time limit, and leaves no process or file behind."""

from __future__ import annotations

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from ..compat.lazy import accelerator, torch
from ..errors import GradfixError
from .rig import prepare_cpu

Result = TypeVar("Result")

_GRACE_SECONDS = 0.5  # for the other ranks to fail in turn, or to print their stacks
_scratch: Path | None = None


class RanksFailed(GradfixError):
    def __init__(self, errors: dict[int, str]) -> None:
        super().__init__("\n".join(f"--- rank {rank} ---\n{text}" for rank, text in errors.items()))
        self.errors = errors  # the first to fail comes first


class RanksHung(RanksFailed):
    """Its `errors` hold each rank's stack."""


def scratch_folder() -> Path:
    """Inside a rank: a folder that the group shares, and that is removed after it."""
    assert _scratch is not None
    return _scratch


def run_ranks(
    work: Callable[..., Result], *args: Any, ranks: int = 2, seconds: float = 60, on_device: bool = False
) -> list[Result]:
    """Each rank's result. Every call gets fresh processes, so no state passes from one group to the next.

    CPU ranks are forked, with DeepSpeed already imported. Ranks on a device are spawned, so `work` must pickle.
    """
    if not on_device:
        prepare_cpu()
    context: Any = multiprocessing.get_context("spawn" if on_device else "fork")
    with tempfile.TemporaryDirectory(prefix="ds_gradfix_") as name:
        folder = Path(name)
        processes = [
            context.Process(target=_rank_main, args=(work, args, rank, ranks, folder, seconds, on_device))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            failed, stuck = _wait(processes, seconds + _GRACE_SECONDS)
            if stuck and not failed:
                for rank in stuck:
                    os.kill(processes[rank].pid, signal.SIGUSR1)
                time.sleep(_GRACE_SECONDS)
                raise RanksHung({rank: f"Hung after {seconds:g} s.\n{_output(folder, rank)}" for rank in stuck})
            if failed:
                raise RanksFailed({rank: _error(folder, rank, processes[rank].exitcode) for rank in failed})
            return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks)]
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()


def _wait(processes: list[Any], seconds: float) -> tuple[list[int], list[int]]:
    """The ranks that failed, in order, and those still running."""
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    failed: list[int] = []
    deadline = time.monotonic() + seconds
    while running and (left := deadline - time.monotonic()) > 0:
        for sentinel in multiprocessing.connection.wait(list(running), left):
            rank = running.pop(sentinel)
            processes[rank].join()
            if processes[rank].exitcode:
                failed.append(rank)
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return failed, list(running.values())


def _output(folder: Path, rank: int) -> str:
    log = folder / f"{rank}.log"
    return log.read_text(errors="replace")[-6000:] if log.exists() else ""


def _error(folder: Path, rank: int, code: int) -> str:
    path = folder / f"{rank}.error"
    return (
        path.read_text(errors="replace") if path.exists() else f"{_output(folder, rank)}\nDied with exit code {code}."
    )


def _rank_main(
    work: Callable[..., Any], args: tuple, rank: int, ranks: int, folder: Path, seconds: float, on_device: bool
) -> None:
    global _scratch
    _scratch = folder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends the group
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(seconds) + 10)  # ends a rank whose parent was killed
    with open(folder / f"{rank}.log", "w", buffering=1) as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = log
        faulthandler.register(signal.SIGUSR1, file=log, all_threads=False)
        try:
            _join_group(rank, ranks, folder, seconds, on_device)
            (folder / f"{rank}.result").write_bytes(pickle.dumps(work(*args)))
            # A rank that leaves early would cut the connections of one that is still receiving.
            while len(list(folder.glob("*.result"))) < ranks:
                time.sleep(0.002)
        except BaseException:
            (folder / f"{rank}.error").write_text(traceback.format_exc())
            os._exit(1)
        os._exit(0)


def _join_group(rank: int, ranks: int, folder: Path, seconds: float, on_device: bool) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(LOCAL_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed

    if on_device:
        accelerator().set_device(rank)
    backend = accelerator().communication_backend_name()
    store = torch.distributed.FileStore(str(folder / "store"), ranks)
    timeout = timedelta(seconds=seconds + 5)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    deepspeed.init_distributed(backend)
