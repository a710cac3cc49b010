"""Fingerprints the inputs of a run without DeepSpeed, and adds up the ranks' where DDP has reduced the gradients."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..audit.schedule import Schedule
from ..journal import data
from ..utils.lazy import compile_check, torch
from ..utils.rendezvous import default_store

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_watching: weakref.WeakKeyDictionary[Any, Inputs] = weakref.WeakKeyDictionary()  # by module
_compile_checks: list[Callable[[], bool]] = []  # looked up beforehand, since a compiler cannot trace that
_numbers = itertools.count()


def _sign_in(key: str, ranks: int) -> int:
    """Returns how many ranks have done so. It waits for none."""
    store = default_store()
    return 0 if store is None else int(store.add(key, ranks))


def _see_inputs(module: Module, args: Any, kwargs: Any) -> None:
    """A function of this file, so that the model still pickles."""
    is_eager = _compile_checks and not _compile_checks[0]()
    if is_eager and module.training and torch.is_grad_enabled() and module in _watching:
        _watching[module].see(module, (args, kwargs))


class Inputs:
    """Its one collective stands in steps that the ranks take together, which it counts by itself.

    It goes on making that collective after a failure on this rank, since the other ranks know nothing of that.
    """

    def __init__(self, ranks: int, every: int, run_local: Callable[..., Any]) -> None:
        """Before DDP wraps the model. A script may turn the journal on for some ranks only, so each one signs in."""
        self._ranks, self._run_local = ranks, run_local
        self._schedule, self._shared_count = Schedule(every), 0
        self._print, self._has_forward = data.DataPrint(), False
        self._module: Callable[[], Module | None] = lambda: None
        self._is_ddp = self._all_take_part = self._reduces = False
        self._handle: Any = None
        self._key = f"ds_gradfix/journal/{next(_numbers)}/{every}"
        _sign_in(self._key, 1)

    def watch(self, module: Module) -> None:
        """`module` is DDP's wrapper if there is one, or else the model. All ranks have met as DDP built that."""
        self._module, self._is_ddp = weakref.ref(module), isinstance(module, torch.nn.parallel.DistributedDataParallel)
        self._all_take_part = self._is_ddp and _sign_in(self._key, 0) == self._ranks
        _compile_checks[:] = [compile_check()]
        _watching[module] = self
        self._renew(module)

    def see(self, module: Any, inputs: object) -> None:
        """A training forward decides whether DDP reduces. Any other forward changes its flags on one rank alone."""
        self._reduces = not self._is_ddp or module.require_backward_grad_sync
        if self._schedule.is_due:
            self._has_forward = True
            self._run_local(self._print.see, inputs)

    def end_step(self, number: int, device: Any) -> list[float] | None:
        """The step's numbers, if they are known."""
        if (module := self._module()) is None:
            return None
        total = None
        if self._is_shared(module):
            self._shared_count = self._shared_count + 1 if self._is_ddp else number
            if self._has_forward:
                table = self._run_local(self._print.table)
                total = self._summed(module, table, number, device) if self._is_ddp else table
            self._schedule.note_step(self._shared_count, False)
        self._renew(module)
        return None if total is None else data.finished(total)

    def _is_shared(self, module: Any) -> bool:
        """Under no_sync() or join(), the ranks may take different numbers of steps."""
        if not self._is_ddp:
            return self._ranks == 1
        return self._all_take_part and self._reduces and not module._join_config.enable

    def _summed(self, ddp: Any, table: Tensor | None, number: int, device: Any) -> Tensor | None:
        """The message also counts the ranks that have failed, and brings the first rank's step."""
        is_first = torch.distributed.get_rank(ddp.process_group) == 0
        own = [0.0] * data.SIZE if table is None else table.tolist()
        message = torch.tensor([*own, table is None, number if is_first else 0], dtype=torch.float32, device=device)
        torch.distributed.all_reduce(message, group=ddp.process_group)
        *_, failures, first_number = message.tolist()
        self._shared_count = int(first_number)
        return None if failures else message[: data.SIZE].cpu()

    def remove_hook(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def _renew(self, module: Module) -> None:
        self._print, self._has_forward = data.DataPrint(), False
        self._reduces = False
        self.remove_hook()
        if (self._schedule.is_due or self._is_ddp) and not isinstance(
            module, torch.jit.ScriptModule
        ):  # which takes no hooks
            self._handle = module.register_forward_pre_hook(_see_inputs, with_kwargs=True)
