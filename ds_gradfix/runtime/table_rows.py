"""Carries out the stops and the config switches of patches/table/."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..compat import adapters
from ..compat.hooks import Call, Hooks, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..errors import GradfixError
from ..plan import config_with_switches_off
from ..run_info import Config
from ..settings import Settings
from .dispatch import Function
from .replacements import Replacements
from .state import EngineState


def around_config_parser(
    replacements: Replacements, settings: Callable[[], Settings], original: Function, dispatch: Function
) -> Function:
    """The engine is not the only reader: zero.Init and ZeRO-3's optimizer each parse the user's config again."""

    def parse(parser: Any, config: Config) -> Any:
        if replacements.live:
            config = config_with_switches_off(config, adapters.running_release(), settings)
        return original(parser, config)

    return parse


def raise_if_stopped(state: EngineState) -> None:
    run, adapter = state.run, state.adapter
    assert run is not None and adapter is not None
    stops = [each for each in state.decisions if each.stops]
    if run.pipeline and state.handshake_hooks:
        # Until the stages share their facts, at the first step, a stop that depends on a stage's layers must wait.
        bare_stages = [replace(run, features=frozenset(), moe=moe) for moe in (False, True)]
        stops = [each for each in stops if all(map(each.patch.needed, bare_stages))]
    if stops:
        causes = (
            f"This run would train wrongly on DeepSpeed {run.release} ({it.patch.name}). {it.reason}" for it in stops
        )
        raise GradfixError(adapter.engine.signed(" ".join(causes)))


def stop_hooks(state: EngineState) -> Hooks:
    """A script that catches the error and goes on must still not take a wrong step."""

    def refuse_step(step: Call, adapter: OptimizerAdapter) -> object:
        raise_if_stopped(state)
        return step.proceed()

    return [points.MODEL_STEP.on(refuse_step)] if any(each.stops for each in state.decisions) else ()
