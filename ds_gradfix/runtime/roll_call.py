"""Checks at start-up that every rank runs the plugin alike. A partly patched job hangs or diverges.

A collective cannot find that out, since an unpatched rank would not join it. The ranks sign in at the c10d store
before an engine is built, and count the signatures afterwards, when building has made them all meet.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..compat.lazy import accelerator, torch
from ..errors import GradfixError
from ..messages import name_ranks

PATIENCE_SECONDS = 15.0
# Building a tensor-parallel engine does not make every rank meet, so one may just be slow.
PATIENCE_WITHOUT_MEETING_SECONDS = 600.0
_POLL_SECONDS = 0.05


class RollCall:
    def __init__(self) -> None:
        self._round = 0
        self._agreed: tuple[Any, str] | None = None
        self._signed: tuple[Any, str] | None = None

    def sign_in(self, identity: Mapping[str, object]) -> None:
        """A later engine with the same identity needs no new round, and may be built on some ranks only."""
        if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
            return
        store = torch.distributed.distributed_c10d._get_default_store()
        text = json.dumps(identity, sort_keys=True)
        if self._agreed == (store, text):
            return
        self._round += 1
        self._signed = (store, text)
        store.set(self._key(f"rank/{torch.distributed.get_rank()}"), text)
        store.add(self._key(_digest(text)), 1)
        store.add(self._key("present"), 1)

    def count(self, ranks_have_met: bool) -> None:
        if self._signed is None:
            return
        (store, text), self._signed = self._signed, None
        world = torch.distributed.get_world_size()
        accelerator().synchronize()  # the meeting may only be queued so far
        deadline = time.monotonic() + (PATIENCE_SECONDS if ranks_have_met else PATIENCE_WITHOUT_MEETING_SECONDS)
        while store.add(self._key("present"), 0) < world and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if store.add(self._key(_digest(text)), 0) < world:
            # compare_set reads a key without waiting for it; an absent one comes back empty.
            answers = [store.compare_set(self._key(f"rank/{rank}"), "", "").decode() for rank in range(world)]
            raise GradfixError(_explain(answers))
        self._agreed = (store, text)

    def _key(self, name: str) -> str:
        # torchrun's store outlives a restart of the workers.
        return f"ds_gradfix/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{self._round}/{name}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _explain(answers: list[str]) -> str:
    usual_text = Counter(filter(None, answers)).most_common(1)[0][0]
    usual = json.loads(usual_text)
    findings = []
    for text in dict.fromkeys(answers):
        ranks = name_ranks([rank for rank, answer in enumerate(answers) if answer == text])
        if not text:
            findings.append(f"The plugin is not active on {ranks}.")
        elif text != usual_text:
            differences = (
                f"{key} is {value!r} on {ranks}, but {usual.get(key)!r} on rank {answers.index(usual_text)}."
                for key, value in json.loads(text).items()
                if value != usual.get(key)
            )
            findings.extend(differences)
    return (
        f"The ranks do not run ds_gradfix alike, so the job would hang or diverge. {' '.join(findings)} "
        "Install the same versions on every host, and give each the same DS_GRADFIX variables or apply() call."
    )
