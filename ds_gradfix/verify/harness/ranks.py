"""Runs a function on a group of real ranks, under a time limit, and leaves no process or file behind."""

from __future__ import annotations

import faulthandler
import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...errors import GradfixError
from ...utils.lazy import accelerator, torch
from ...utils.types import ProcessGroup
from .cpu import prepare_cpu, prepare_torch

Value = TypeVar("Value")

_GRACE_SECONDS = 0.5  # for the other ranks to fail in turn, or to print their stacks
_SPAWN_SECONDS = 300  # for importing torch and DeepSpeed
_TASKS_PER_GROUP = 150  # A rank never frees its engines, so a group is replaced after so many.
_LOG_TAIL = 20_000  # characters, which hold a whole stack
_COUNT_DEVICES = """
from ds_gradfix.verify.harness.cpu import prepare_torch
prepare_torch()
from deepspeed.accelerator import get_accelerator
accelerator = get_accelerator()
print("devices:", 0 if accelerator.device_name() == "cpu" else accelerator.device_count())"""
_scratch: Path | None = None
_pool: dict[tuple[int, bool], _Group] | None = None  # the idle groups, by their size and whether they are on GPUs
# Pipelines, experts and autocast keep their state in these modules of DeepSpeed.
_STATEFUL_MODULES = ("utils.groups", "runtime.torch_autocast", "runtime.pipe.p2p", "runtime.utils")


class _Task(NamedTuple):
    work: Callable[..., Any]
    arguments: tuple
    seconds: float


class RanksFailed(GradfixError):
    def __init__(self, errors: dict[int, str]) -> None:
        lines = (line for rank, text in errors.items() for line in (f"--- rank {rank} ---", *text.split("\n")))
        super().__init__("\n  ".join(lines))
        self.errors = errors  # They are in the order in which the ranks failed.


class RanksHung(RanksFailed):
    """Its `errors` hold each rank's stack."""


def device_count() -> int:
    """Counts the GPUs in another process. If there are none, this one must still import DeepSpeed for the CPU."""
    done = subprocess.run([sys.executable, "-c", _COUNT_DEVICES], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise GradfixError(f"The search for GPUs failed ({cause}).")
    return int(re.findall(r"^devices: (\d+)$", done.stdout, re.MULTILINE)[-1])


def scratch_folder() -> Path:
    """A folder that the ranks of this call share, and that is removed afterwards. Call it inside a rank."""
    assert _scratch is not None
    return _scratch


def from_all_ranks(value: Value) -> list[Value]:
    gathered = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, value)
    return gathered


def run_ranks(
    work: Callable[..., Value],
    *args: Any,
    ranks: int = 2,
    seconds: float = 60,
    on_device: bool = False,
    reusable: bool = False,
) -> list[Value]:
    """Runs `work(*args)` in fresh processes, and returns each rank's result.

    CPU ranks are forked, with DeepSpeed already imported. GPU ranks are spawned, so `work` must pickle. They share GPUs
    if there are too few.

    Set `reusable` if `work` pickles and leaves nothing patched. Inside `reusing_ranks()`, it may then run on ranks that
    have run other work before.
    """
    pool = _pool if reusable else None
    group = pool.pop((ranks, on_device), None) if pool is not None else None
    try:
        if group is None:
            group = _Group(ranks, on_device)
            group.start(_Task(work, args, seconds))
        else:
            group.send(_Task(work, args, seconds))
        results = group.collect(seconds)
        if pool is not None and group.tasks < _TASKS_PER_GROUP:
            pool[ranks, on_device], group = group, None
        return results
    finally:
        if group is not None:
            group.close()


@contextmanager
def reusing_ranks() -> Iterator[None]:
    """Keeps groups alive between calls, as a start costs more than a small trial. A group that failed is closed."""
    global _pool
    pool: dict[tuple[int, bool], _Group] = {}
    _pool = pool
    try:
        yield
    finally:
        _pool = None
        for group in pool.values():
            group.close()


class _Group:
    """The processes of a group of ranks, and their folder. Each rank runs one task after another."""

    def __init__(self, ranks: int, on_device: bool) -> None:
        if not on_device:
            prepare_cpu()
        self.ranks, self.on_device, self.tasks = ranks, on_device, 1
        self.folder = Path(tempfile.mkdtemp(prefix="ds_gradfix_"))
        self.processes: list[Any] = []
        self.pipes: list[Connection] = []

    def start(self, task: _Task) -> None:
        context: Any = multiprocessing.get_context("spawn" if self.on_device else "fork")
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            arguments = (task, theirs, rank, self.ranks, self.folder, self.on_device)
            process = context.Process(target=_rank_main, args=arguments)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def send(self, task: _Task) -> None:
        self.tasks += 1
        for pipe in self.pipes:
            pipe.send(task)

    def collect(self, seconds: float) -> list[Any]:
        waiting: dict[Any, int] = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        results: dict[int, Any] = {}
        errors: dict[int, tuple[float, str]] = {}
        deadline = time.monotonic() + seconds + (_SPAWN_SECONDS if self.on_device and self.tasks == 1 else 0)
        while waiting and (left := deadline - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(list(waiting), left):
                rank = waiting.pop(pipe)
                try:
                    failed_at, answer = pickle.loads(self.pipes[rank].recv_bytes())
                except (EOFError, ConnectionError):
                    failed_at, answer = 0.0, f"The rank died.\n{self._output(rank)}"
                if failed_at is None:
                    results[rank] = answer
                else:
                    errors[rank] = failed_at, answer
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if errors:
            raise RanksFailed({rank: errors[rank][1] for rank in sorted(errors, key=errors.__getitem__)})
        if waiting:
            for rank in waiting.values():
                os.kill(self.processes[rank].pid, signal.SIGUSR1)
            time.sleep(_GRACE_SECONDS)
            raise RanksHung({rank: f"Hung after {seconds:g} s.\n{self._output(rank)}" for rank in waiting.values()})
        return [results[rank] for rank in range(self.ranks)]

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes):
            process.join()
            pipe.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _output(self, rank: int) -> str:
        log = self.folder / f"{rank}.log"
        return log.read_text(errors="replace")[-_LOG_TAIL:] if log.exists() else ""


def _rank_main(task: _Task, pipe: Connection, rank: int, ranks: int, folder: Path, on_device: bool) -> None:
    global _scratch
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends the group.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not on_device:
        _run_as_batch()
        gc.freeze()  # Otherwise the first collection would copy all of the parent's memory.
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    with open(folder / f"{rank}.log", "w", buffering=1) as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = log
        faulthandler.register(signal.SIGUSR1, file=log, all_threads=False)
        try:
            _join_group(rank, ranks, folder, task.seconds, on_device)
            as_new = _ProcessWideState()
            for number in itertools.count():
                _scratch = folder / f"job{number}"
                _scratch.mkdir(exist_ok=True)
                pipe.send_bytes(pickle.dumps((None, task.work(*task.arguments))))
                task = pipe.recv()  # Waiting here also keeps the connections open for a rank that is still receiving.
                as_new.restore()
        except BaseException:
            pipe.send_bytes(pickle.dumps((time.time(), traceback.format_exc())))
        finally:
            os._exit(1)


def _run_as_batch() -> None:
    """Keeps gloo's polling thread from preempting the holder of its lock and spinning. New threads inherit this."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # type: ignore[attr-defined, unused-ignore]


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _join_group(rank: int, ranks: int, folder: Path, seconds: float, on_device: bool) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(LOCAL_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if on_device:
        _take_gpu(rank, ranks)
    import deepspeed

    backend = accelerator().communication_backend_name()
    store = torch.distributed.FileStore(str(folder / "store"), ranks)
    timeout = timedelta(seconds=seconds + _SPAWN_SECONDS)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    deepspeed.init_distributed(backend)


def _take_gpu(rank: int, ranks: int) -> None:
    prepare_torch()
    gpus = accelerator().device_count()
    if gpus < ranks:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts. They then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ.update(LOCAL_RANK=str(rank % gpus))
    accelerator().set_device(rank % gpus)


class _ProcessWideState:
    """Lets each task run as if in a fresh process. It restores DeepSpeed's globals, and recycles process groups."""

    def __init__(self) -> None:
        modules = filter(None, (sys.modules.get(f"deepspeed.{name}") for name in _STATEFUL_MODULES))
        self._saved = {module: _copied(vars(module)) for module in modules}
        self._groups: dict[tuple[str, int], ProcessGroup] = {}
        self._asked: Counter[str] = Counter()
        self._new_group, torch.distributed.new_group = torch.distributed.new_group, self._recycled_group

    def restore(self) -> None:
        for module, values in self._saved.items():
            vars(module).update(_copied(values))
        self._asked.clear()
        gc.freeze()

    def _recycled_group(self, *args: Any, **kwargs: Any) -> ProcessGroup:
        """Reuses an earlier task's group, whose threads keep polling anyway. One task never gets a group twice."""
        request = repr((args, kwargs))
        self._asked[request] += 1
        key = request, self._asked[request]
        if key not in self._groups:
            self._groups[key] = self._new_group(*args, **kwargs)
        return self._groups[key]


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in values.items() if not name.startswith("__")}
    return {name: value.copy() if isinstance(value, (dict, list)) else value for name, value in own.items()}
