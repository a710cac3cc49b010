"""Checks at start-up that the ranks of an engine run the plugin alike. A partly patched job hangs or diverges.

A collective cannot find that out, since an unpatched rank would not join it. So each rank signs in at the c10d store
when it has built an engine that trains. A missing signature may only mean a slow rank, until the first step: by then
that rank has taken part in the reduction, and so has built its engine.
"""

import json
import logging
import time
from collections import Counter
from collections.abc import Mapping

from ..compat import parallel
from ..compat.engine import Engine
from ..compat.hooks import Call
from ..compat.optimizers.adapter import OptimizerAdapter
from ..errors import GradfixError
from ..messages import name_ranks, say
from ..utils.lazy import accelerator, dist
from ..utils.rendezvous import default_store

PATIENCE_SECONDS = 15.0
# This holds where no reduction shows that all ranks have arrived. The step's own collectives would wait too.
PATIENCE_WITHOUT_REDUCTION_SECONDS = 1800.0
_POLL_SECONDS = 0.05
_NEIGHBOURS = 8  # Each rank checks the next few in each of its groups, which covers all ranks.

_signed_before: set[str] = set()


class Handshake:
    """One engine's start-up handshake: `at_build`, and then `before_step` if some ranks were still missing.

    The keys hold no count of restarts, which torchrun counts differently on each host. A rank overwrites its old key.
    """

    def __init__(self, engine: Engine, identity: Mapping[str, object]) -> None:
        self._text = json.dumps(identity, sort_keys=True)
        self._rank = dist.get_rank()
        self._groups = [parallel.ranks_in(group) for group in parallel.spanning_groups(engine)]
        rings = [(ranks * 2)[ranks.index(self._rank) + 1 :] for ranks in self._groups]
        self._missing = {rank for ring in rings for rank in ring[:_NEIGHBOURS]} - {self._rank}

    def at_build(self) -> bool:
        """Returns whether all are present. Raises only for a rank that has signed in with something else."""
        if not self._missing or (store := default_store()) is None:
            return True
        store.set(f"ds_gradfix/{self._rank}/{self._text}", "present")
        store.set(f"ds_gradfix/{self._rank}", self._text)
        _signed_before.add(self._text)
        self._wait(PATIENCE_SECONDS)
        # A signature that this rank has used too is that of an earlier engine.
        if any(_read(rank) not in {"", *_signed_before} for rank in self._missing):
            raise GradfixError(self._explain())
        if self._missing:
            late = name_ranks(sorted(self._missing))
            say(logging.INFO, f"No sign of the plugin on {late} yet. Without one, the job stops at the first step.")
        return not self._missing

    def before_step(self, step: Call, adapter: OptimizerAdapter) -> object:
        if self._missing:
            accelerator().synchronize()  # So far, the reduction may only be queued.
            have_reduced = adapter.engine.reduces_gradients and not adapter.tensor_parallel
            self._wait(PATIENCE_SECONDS if have_reduced else PATIENCE_WITHOUT_REDUCTION_SECONDS)
        if self._missing:
            raise GradfixError(self._explain())
        return step.proceed()

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._missing = {rank for rank in self._missing if not _read(f"{rank}/{self._text}")}
            if not self._missing or time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)

    def _explain(self) -> str:
        return _name_differences(
            {rank: _read(rank) for rank in sorted({rank for ranks in self._groups for rank in ranks})}
        )


def _read(key: object) -> str:
    """Unlike get, compare_set does not wait. An absent key comes back empty."""
    store = default_store()
    return store.compare_set(f"ds_gradfix/{key}", "", "").decode() if store else ""


def _name_differences(answers: dict[int, str]) -> str:
    usual_text = Counter(filter(None, answers.values())).most_common(1)[0][0]
    usual = json.loads(usual_text)
    usual_rank = next(rank for rank, answer in answers.items() if answer == usual_text)
    findings = []
    for text in dict.fromkeys(answers.values()):
        ranks = name_ranks([rank for rank, answer in answers.items() if answer == text])
        if not text:
            findings.append(f"The plugin is not active on {ranks}.")
        elif text != usual_text:
            differences = (
                f"{key} is {value!r} on {ranks}, but {usual.get(key)!r} on rank {usual_rank}."
                for key, value in json.loads(text).items()
                if value != usual.get(key)
            )
            findings.extend(differences)
    return (
        f"The ranks do not run ds_gradfix alike, so the job would hang or diverge. {' '.join(findings)} "
        "Install the same versions on every host, and give each the same DS_GRADFIX variables or apply() call."
    )
