"""An MoE layer sizes its all-to-all by the rank's own number of tokens. Ranks whose sizes differ hang or abort.

Padding would need a collective in every layer, so we stop before the all-to-all, and say why.
"""

from __future__ import annotations

from contextlib import ExitStack

from ..compat import experts
from ..compat.hooks import Call, points
from ..compat.hooks.calls import Route
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Harm
from ..utils.lockstep import Account, Lockstep
from ..utils.types import Module
from .patch import EVERY_RELEASE, Affected, Patch


class _Groups(dict[Module, Lockstep]):
    """Maps each router to the sequence of its expert-parallel group."""


def _explain(*accounts: Account) -> str:
    one, other = sorted(accounts, key=lambda account: account["rank"])
    return (
        f"An MoE layer has room for {one['capacity']} tokens in each expert on rank {one['rank']}, and for "
        f"{other['capacity']} on rank {other['rank']}, so its all-to-all would hang. The room follows from the rank's "
        "number of tokens. Pad the batches of all ranks to one size, or raise the layer's min_capacity above both. "
        "To go on regardless, set disable=moe-capacity."
    )


def start(built: Call, adapter: OptimizerAdapter) -> object:
    for ranks, routers in experts.routers_by_group(adapter.engine).items():
        lockstep = Lockstep(ranks, lambda event: {"capacity": event[0]}, _explain)
        built.memory(_Groups).update(dict.fromkeys(routers, lockstep))
    return built.proceed()


def check_capacity(route: Route, adapter: OptimizerAdapter) -> object:
    routes, lockstep = route.proceed(), route.memory(_Groups).get(route.router)
    if lockstep is not None and (capacity := experts.own_capacity(route.router, routes)) is not None:
        if route.router.training:
            lockstep.check((capacity,), experts.shape_of(route.router))
        else:
            lockstep.note((capacity,))
    return routes


def listen(forward: Call, adapter: OptimizerAdapter) -> object:
    with ExitStack() as stack:
        for lockstep in set(forward.memory(_Groups).values()):
            stack.enter_context(lockstep.listening())
        return forward.proceed()


def rest(step: Call, adapter: OptimizerAdapter) -> object:
    for lockstep in step.memory(_Groups).values():
        lockstep.rest()
    return step.proceed()


PATCH = Patch(
    name="moe-capacity",
    summary="Ranks with different numbers of tokens hang or abort in an MoE layer, and no error says why.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "a mixture of experts",
            lambda run: run.moe,
            [
                points.BUILT.on(start),
                points.FORWARD.on(listen),
                points.ROUTE.on(check_capacity),
                points.MODEL_STEP.on(rest),
            ],
        ),
    ),
    precondition="the ranks' batches differ in size",
    harm=Harm.CRASH,
    only_explains=True,
)
