"""The kinds of row. Each is a Patch, so the plan, `disable`, `status` and `check` treat it like any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...compat.hooks import Call, points
from ...compat.hooks.points import Hook
from ...compat.optimizers.adapter import OptimizerAdapter
from ...errors import GradfixError
from ...run_info import Feature, Run
from ..patch import Affected, ConfigSwitch, Patch


def notice(
    name: str,
    summary: str,
    workaround: str,
    *,
    releases: str,
    runs: str,
    when: Callable[[Run], bool],
    feature: Feature | None = None,
    libraries: tuple[str, ...] = (),
    also: tuple[Affected, ...] = (),
    **fields: Any,
) -> Patch:
    """Warns a run that meets the defect. `runs` is `when` in words, and `fields` are further fields of Patch."""
    affected = Affected((releases,), runs, when, feature=feature, libraries=libraries)
    return Patch(name, summary, (affected, *also), workaround=workaround, **fields)


def stop(name: str, summary: str, workaround: str, **arguments: Any) -> Patch:
    """Takes the arguments of a notice, and raises where that would warn. Every run that meets it must be wrong.

    The ranks do not confer, so `when` and `feature` must be about something that all of them see.
    """
    row = notice(name, summary, workaround, stops=True, **arguments)
    if row.precondition:
        raise ValueError(f"{name}: a stop takes no precondition, since it would also stop the runs that lack it.")
    return row


def repair(
    name: str, summary: str, *hooks: Hook, releases: str, runs: str, when: Callable[[Run], bool], **fields: Any
) -> Patch:
    """A repair of a few lines, whose summary says all that a page would."""
    return Patch(name, summary, (Affected((releases,), runs, when, hooks),), **fields)


def switch(
    name: str,
    summary: str,
    turns_off: ConfigSwitch,
    *,
    releases: str,
    runs: str,
    is_built_in: Callable[[OptimizerAdapter], bool] = lambda adapter: False,
    **fields: Any,
) -> Patch:
    """Repairs a run by turning a key of its config off, and says so. Run.setting() still gives the user's value.

    zero.Init may have read the key before apply(). `is_built_in` says whether it has, and the run then stops.
    """

    def announce(built: Call, adapter: OptimizerAdapter) -> object:
        if is_built_in(adapter):
            cause = (
                f"The model was built with {turns_off.key}, which the plugin can no longer turn off. {summary} "
                "Call ds_gradfix.apply() before the model is built, or build it without that setting."
            )
            raise GradfixError(built.settings.word_stop(name, cause))
        adapter.engine.warn(
            f"The plugin has turned {turns_off.key} off for this run ({name}). With it on: {summary} "
            f"To keep it on, set disable={name}."
        )
        built.acted()
        return built.proceed()

    affected = Affected((releases,), runs, lambda run: turns_off.applies_to(run.config), [points.BUILT.on(announce)])
    return Patch(name, summary, (affected,), turns_off=turns_off, **fields)
