"""Finds settings that do not do what they seem to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..compat import config_rules as rules
from ..plan import PatchState, plan
from ..run_info import Family, lookup
from ..settings import Settings
from .errors import quoted
from .possible_runs import PossibleRun
from .values import AUTO, Config, is_number

WARM_UP_PERCENT = 15  # A 1-bit optimizer needs at least this share of the run for its variance to settle.
_RACE_PATCH = "overlap-comm"
_RACE_WORKAROUNDS = ("overlap_comm", "use_multi_rank_bucket_allreduce", "contiguous_gradients")


@dataclass(frozen=True)
class Mistake:
    """A remark about one key of a config. The fields are keys of `check --json`."""

    kind: str
    key: str
    message: str
    fails: bool = True  # It is False where the config may well be meant that way.


def check_clipping(config: Config, release: str) -> Iterator[Mistake]:
    limit = config.get("gradient_clipping")
    if "gradient_clipping" not in config:
        default = rules.default_clip_limit(release)
        message = (
            f"Missing, so stock DeepSpeed {release} {f'clips at {default}' if default else 'does not clip'}, "
            "whatever the script asks for. Under Trainer the plugin uses max_grad_norm. "
            'Set a number, 0 for no clipping, or "auto" under Trainer or accelerate.'
        )
        yield Mistake("missing-clipping", "gradient_clipping", message, fails=False)
    elif limit != AUTO and not is_number(limit):
        message = f"{quoted(limit)} is not a number. Give the largest norm, such as 1.0, or 0 for no clipping."
        yield Mistake("non-numeric-clipping", "gradient_clipping", message)
    if "max_grad_norm" in config:
        message = "DeepSpeed ignores this key. Its clip limit is gradient_clipping."
        yield Mistake("max-grad-norm", "max_grad_norm", message, fails=config["max_grad_norm"] != limit)
    if lookup(config, "optimizer.params.max_grad_norm") is not None:
        message = "DeepSpeed refuses this key. Its clip limit is gradient_clipping, at the top level."
        yield Mistake("max-grad-norm", "optimizer.params.max_grad_norm", message)


def check_freeze_step(config: Config, steps: int | None) -> Iterator[Mistake]:
    key = rules.FREEZE_KEYS.get(lookup(config, "optimizer.type", "").lower())
    path = f"optimizer.params.{key}"
    freeze = lookup(config, path, rules.DEFAULT_FREEZE_STEP)
    total = steps or lookup(config, "scheduler.params.total_num_steps")
    if key is None or not is_number(freeze) or not is_number(total) or abs(total) == math.inf:
        return
    least = -(-int(total) * WARM_UP_PERCENT // 100)
    if freeze < least:
        message = (
            f"{quoted(freeze)} is under {WARM_UP_PERCENT}% of the {int(total)} steps. The variance is frozen "
            f"before it has settled, which can end in NaN. Use at least {least}."
        )
        yield Mistake("early-freeze", path, message)


def check_workarounds(config: Config, runs: Sequence[PossibleRun], release: str, settings: Settings) -> Iterator[str]:
    """Note the settings that people turn off to avoid a stream race, where a patch closes that race."""
    turned_off = [f"{key}=false" for key in _RACE_WORKAROUNDS if lookup(config, f"zero_optimization.{key}") is False]
    run = next((each.run for each in runs if each.run.family is Family.ZERO12 and each.plain_model), None)
    if not turned_off or run is None:
        return
    decisions = plan(release, replace(run, overlap_comm=True, contiguous_gradients=True), settings)
    if any(each.patch.name == _RACE_PATCH and each.state is PatchState.ACTIVE for each in decisions):
        yield (
            f"{', '.join(turned_off)}: if you set this to avoid NaN, the {_RACE_PATCH} patch may make it unnecessary. "
            "No real GPU has confirmed that, so run `ds-gradfix verify` on yours before you change it."
        )
