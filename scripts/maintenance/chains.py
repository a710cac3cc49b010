"""Reads each family's chain of hooks through a step from real engines."""

from __future__ import annotations

from dataclasses import replace

from ds_gradfix.compat.hooks.points import HOOK_POINTS
from ds_gradfix.patches import PATCHES
from ds_gradfix.runtime.state import state_of
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import CLIP, FAMILIES

from .markdown import table
from .results import ROOT

PAGE = ROOT / "docs" / "hook-chains.md"
_INTRODUCTION = """# Hook chains

<!-- Written by scripts/hook_chains.py. -->

These are the hooks that an optimizer step passes through, for each class that DeepSpeed wraps around the optimizer.
The run has clipping and two micro-batches, and every patch is enabled. Names in code type are functions of the adapter
or the runtime, names with capitals are callbacks, and the rest are patches."""
# Every family passes through BACKWARD, MODEL_STEP and INNER_STEP. These are the hook points between the last two.
_POINTS_IN_STEP = {
    "plain": ["PLAIN_CLIP"],
    "fused": ["OPTIMIZER_STEP", "UPDATE_SCALE", "HALF_NORM"],
    "unfused": ["OPTIMIZER_STEP", "UPDATE_SCALE", "HALF_NORM"],
    "bf16-optimizer": ["OPTIMIZER_STEP", "BF16_DENSE_NORM"],
    "zero1": ["OPTIMIZER_STEP", "OVERFLOW_SCAN", "UPDATE_SCALE", "ZERO_NORM"],
    "zero3": ["OPTIMIZER_STEP", "OVERFLOW_SCAN", "UPDATE_SCALE", "ZERO_NORM"],
}


def _section(case: Case, points: list[str]) -> list[str]:
    from ds_gradfix.verify.replay.trainee import Trainee

    switch_plugin({"enable": [patch.name for patch in PATCHES if patch.repairs]})
    state = state_of(Trainee(case).engine)

    def hooks_at(name: str) -> str:
        return ", ".join(
            f"`{function.__name__.lstrip('_')}`" if context.owner in ("adapter", "runtime") else context.owner
            for function, context in state.chains[HOOK_POINTS[name]]
        )

    rows = ([f"`{name}`", hooks_at(name)] for name in ("BACKWARD", "MODEL_STEP", *points, "INNER_STEP"))
    title = f"## {state.run.family.value}, {case.precision}"
    return ["", title, "", *table(["Hook point", "Hooks, outermost first"], rows)]


def render_chains() -> str:
    lines = [_INTRODUCTION]
    for family, points in _POINTS_IN_STEP.items():
        case = replace(FAMILIES[family], ranks=1, clip=CLIP, accumulation=2)
        lines += run_ranks(_section, case, points, ranks=1)[0]
    return "\n".join(lines) + "\n"
