"""Fingerprints the inputs of a run without DeepSpeed. Under DDP, the ranks' fingerprints are added up."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

from ..audit.schedule import Schedule
from ..journal import data
from ..utils.lazy import compile_check, torch
from ..utils.rendezvous import default_store
from ..utils.types import Module, ProcessGroup, Tensor
from .base import RunLocal

_watching: weakref.WeakKeyDictionary[Module, PlainInputs] = weakref.WeakKeyDictionary()
_compile_checks: list[Callable[[], bool]] = []  # It is looked up beforehand, since a compiler cannot trace that.
_numbers = itertools.count()


def _add_to_count(key: str, amount: int) -> int:
    """Returns the new count, which all ranks share. It waits for no rank."""
    store = default_store()
    return 0 if store is None else int(store.add(key, amount))


def _see_inputs(module: Module, args: object, kwargs: object) -> None:
    """This hook is a plain function, so that the model still pickles."""
    is_eager = _compile_checks and not _compile_checks[0]()
    if is_eager and module.training and torch.is_grad_enabled() and module in _watching:
        _watching[module].see(module, (args, kwargs))


class PlainInputs:
    """Follows the training forwards of one model. Make it before DDP wraps that model.

    Its one collective runs only in steps that the ranks take together, which it counts by itself. It goes on with that
    collective after a failure on this rank, since the other ranks know nothing of the failure.
    """

    def __init__(self, ranks: int, every: int, run_local: RunLocal) -> None:
        self._ranks, self._run_local = ranks, run_local
        self._schedule, self._shared_steps = Schedule(every), 0
        self._fingerprint: data.InputFingerprint | None = None  # It is None until a due step has had a forward.
        self._module: Callable[[], Module | None] = lambda: None
        self._is_ddp = self._all_take_part = self._reduces = False
        self._handle: torch.utils.hooks.RemovableHandle | None = None
        # A script may turn the journal on for some ranks only, so the ranks count themselves.
        self._key = f"ds_gradfix/journal/{next(_numbers)}/{every}"
        _add_to_count(self._key, 1)

    def watch(self, module: Module) -> None:
        """`module` is DDP's wrapper if there is one. Building that is a collective, so the count is complete now."""
        self._module, self._is_ddp = weakref.ref(module), isinstance(module, torch.nn.parallel.DistributedDataParallel)
        self._all_take_part = self._is_ddp and _add_to_count(self._key, 0) == self._ranks
        _compile_checks[:] = [compile_check()]
        _watching[module] = self
        self._begin_step(module)

    def see(self, module: Module, inputs: object) -> None:
        """A training forward decides whether DDP reduces. Any other forward may change its flags on one rank alone."""
        self._reduces = self._is_ddp and bool(module.require_backward_grad_sync)
        if self._schedule.is_due:
            self._fingerprint = self._fingerprint or data.InputFingerprint()
            self._run_local(self._fingerprint.see, inputs)

    def see_loss(self, loss: Tensor) -> None:
        if self._fingerprint is not None and torch.is_tensor(loss) and loss.numel() == 1:
            self._fingerprint.losses.append(loss.detach().clone())

    def end_step(self, number: int, device: torch.device) -> dict[str, list[float]] | None:
        """Returns the fingerprint of the step's inputs and its loss, if they are known."""
        if (module := self._module()) is None:
            return None
        ddp = module if isinstance(module, torch.nn.parallel.DistributedDataParallel) else None
        if ddp is None:
            is_shared = self._ranks == 1
        else:  # Under no_sync() or join(), the ranks may take different numbers of steps.
            is_shared = self._all_take_part and self._reduces and not ddp._join_config.enable
        total = None
        if is_shared:
            self._shared_steps = number if ddp is None else self._shared_steps + 1
            if self._fingerprint is not None:
                table = self._run_local(self._fingerprint.table)
                total = table if ddp is None else self._sum_over_ranks(ddp.process_group, table, number, device)
            self._schedule.note_step(self._shared_steps, False)
        self._begin_step(module)
        return None if total is None else data.finished(total)

    def _sum_over_ranks(
        self, group: ProcessGroup, table: Tensor | None, number: int, device: torch.device
    ) -> Tensor | None:
        """The same all-reduce counts the ranks that have failed, and brings the first rank's step number."""
        is_first = torch.distributed.get_rank(group) == 0
        own = [0.0] * data.SIZE if table is None else table.tolist()
        message = torch.tensor([*own, table is None, number if is_first else 0], dtype=torch.float32, device=device)
        torch.distributed.all_reduce(message, group=group)
        *_, failures, first_number = message.tolist()
        self._shared_steps = int(first_number)
        return None if failures else message[: data.SIZE].cpu()

    def remove_hook(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def _begin_step(self, module: Module) -> None:
        self._fingerprint, self._reduces = None, False
        self.remove_hook()
        takes_hooks = not isinstance(module, torch.jit.ScriptModule)
        if takes_hooks and (self._schedule.is_due or self._is_ddp):
            self._handle = module.register_forward_pre_hook(_see_inputs, with_kwargs=True)
