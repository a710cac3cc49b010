"""Compares a script's patched run with its stock run."""

from __future__ import annotations

import functools
import gc
from typing import TYPE_CHECKING, NamedTuple

from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.outcome import Outcome, failed_outcome, fails_as_stock
from ds_gradfix.verify.harness.plugin import Plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks

from .script import Script

if TYPE_CHECKING:
    from .training import ScriptResult

SAME, REPAIRED, RESCUED, NO_YARDSTICK, HARMED = (
    "same bits",
    "changed by a repair alone",
    "only stock is ruined by the NaN",
    "stock cannot run it",
    "HARMED",
)
ONLY_STOCK_FAILS = "only stock stops with an error"
# Each habit meets both audited and ordinary steps. Adafactor is let run on its flat shards, to be compared.
PLUGIN: Plugin = {"audit_every": 3, "disable": ["flat-shards"]}
_SECONDS = 240  # Tracing a transformer for torch.compile can take a minute on a busy machine.


class HarmVerdict(NamedTuple):
    kind: str
    detail: str = ""
    # The checks that the audit has left out. That of the learning rate always is, as no script gives a scheduler.
    not_judged: tuple[str, ...] = ()


@functools.cache
def _prepare() -> None:
    prepare_cpu()
    from . import kernels, models, optimizers, training  # noqa: F401  (imported once here, and not again in each forked rank)

    models.import_lazy_modules()
    for name in optimizers.RUNNABLE:  # A missing library must be an error here, and not count as stock's failure.
        optimizers.optimizer_class(name)
    kernels.use_files_for_nvme()
    gc.freeze()


def _run(script: Script, plugin: Plugin | None) -> list[ScriptResult]:
    from . import training

    # CPU Adam needs fresh ranks: older ones were forked before it was compiled, and its kernel keeps state.
    reusable = script.optimizer != "cpu_adam"
    return run_ranks(training.run, script, plugin, ranks=script.ranks, seconds=_SECONDS, reusable=reusable)


def judge(script: Script) -> HarmVerdict:
    _prepare()
    from . import kernels

    if script.optimizer == "cpu_adam":
        kernels.build_kernel("CPUAdamBuilder")
    try:
        stock = _run(script, None)
    except RanksFailed as failure:
        crash = failed_outcome(failure)
    else:
        return _judge_against(script, stock)
    # Ranks that were forked inside the handler would chain their own errors to stock's.
    return _judge_where_stock_fails(script, crash)


def _judge_against(script: Script, stock: list[ScriptResult]) -> HarmVerdict:
    try:
        patched = _run(script, PLUGIN)
        return _compare(script, stock, patched)._replace(not_judged=tuple(sorted(patched[0].not_judged - {"rate"})))
    except RanksFailed as failure:
        return HarmVerdict(HARMED, f"{failed_outcome(failure)}\n{failure}")


def _judge_where_stock_fails(script: Script, stock: Outcome) -> HarmVerdict:
    try:
        patched = _run(script, PLUGIN)
    except RanksFailed as failure:
        if fails_as_stock(failed_outcome(failure), stock):
            return HarmVerdict(NO_YARDSTICK, str(stock))
        return HarmVerdict(HARMED, f"{failed_outcome(failure)}, where stock has {stock}\n{failure}")
    if not all(each.finite for each in patched):
        return HarmVerdict(HARMED, f"the weights are not finite, where stock has {stock}")
    return HarmVerdict(ONLY_STOCK_FAILS, str(stock))


def _compare(script: Script, stock: list[ScriptResult], patched: list[ScriptResult]) -> HarmVerdict:
    ruined = not all(each.finite for each in stock)
    if ruined and not script.nan:
        return HarmVerdict(NO_YARDSTICK, "its weights are not finite")
    for theirs, ours in zip(stock, patched):
        if false := [text for text in ours.messages if not any(each in text for each in script.true_warnings())]:
            return HarmVerdict(HARMED, f"a false warning: {false[0]}")
        if new := ours.python_warnings - theirs.python_warnings:
            return HarmVerdict(HARMED, f"a new warning: {new.pop()}")
        if not ours.finite:
            return HarmVerdict(HARMED, "the weights are not finite")
        if ours.spare_has_moved:
            return HarmVerdict(HARMED, "a layer that is never used has moved")
        if ours.graphs != theirs.graphs and not ruined:
            return HarmVerdict(HARMED, f"other compiled graphs: {ours.graphs ^ theirs.graphs}")
    if ruined:
        return HarmVerdict(RESCUED)
    if _digests(stock) == _digests(patched):
        return HarmVerdict(SAME)
    repairs = sorted(script.repairs() & patched[0].active)
    if repairs and _digests(stock) == _digests(_run(script, {**PLUGIN, "disable": [*PLUGIN["disable"], *repairs]})):
        return HarmVerdict(REPAIRED, ", ".join(repairs))
    if any(_digests(stock) != _digests(_run(script, None)) for _ in range(2)):
        return HarmVerdict(NO_YARDSTICK, "its bits change from run to run")
    return HarmVerdict(HARMED, "other bits")


def _digests(results: list[ScriptResult]) -> list[str]:
    return [each.digest for each in results]
