"""Each family's chain of hooks through a step, read from real engines."""

from __future__ import annotations

from dataclasses import replace

from ds_gradfix.compat.hooks.points import HOOK_POINTS
from ds_gradfix.patches import PATCHES
from ds_gradfix.runtime.state import state_of
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import CLIP, FAMILIES

MARK = "<!-- Everything below is written by scripts/architecture.py. -->\n"
_NORM_SEAMS = {
    "plain": ["PLAIN_CLIP"],
    "fused": ["OPTIMIZER_STEP", "UPDATE_SCALE", "HALF_NORM"],
    "unfused": ["OPTIMIZER_STEP", "UPDATE_SCALE", "HALF_NORM"],
    "bf16-optimizer": ["OPTIMIZER_STEP", "BF16_DENSE_NORM"],
    "zero1": ["OPTIMIZER_STEP", "OVERFLOW_SCAN", "UPDATE_SCALE", "ZERO_NORM"],
    "zero3": ["OPTIMIZER_STEP", "OVERFLOW_SCAN", "UPDATE_SCALE", "ZERO_NORM"],
}


def _table(case: Case, points: list[str]) -> str:
    from ds_gradfix.verify.replay.trainee import Trainee

    switch_plugin({"enable": [patch.name for patch in PATCHES if patch.repairs]})
    state = state_of(Trainee(case).engine)
    lines = [
        f"### {state.run.family.value}, {case.precision}",
        "",
        "| HookPoint | Hooks, outermost first |",
        "|---|---|",
    ]
    for name in ("BACKWARD", "MODEL_STEP", *points, "INNER_STEP"):
        hooks = (
            f"`{function.__name__.lstrip('_')}`" if context.owner in ("adapter", "runtime") else context.owner
            for function, context in state.chains[HOOK_POINTS[name]]
        )
        lines.append(f"| `{name}` | {', '.join(hooks)} |")
    return "\n".join(lines) + "\n"


def render_chains() -> str:
    cases = {family: replace(FAMILIES[family], ranks=1, clip=CLIP, accumulation=2) for family in _NORM_SEAMS}
    return "".join(
        "\n" + run_ranks(_table, cases[family], points, ranks=1)[0] for family, points in _NORM_SEAMS.items()
    )
