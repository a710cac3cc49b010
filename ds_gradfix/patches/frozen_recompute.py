"""A checkpoint's recomputation keeps a frozen weight itself, and ZeRO-3 empties it before the backward reads it."""

from ..compat import gathering
from ..compat.hooks import Call, process
from ..run_info import Family, Harm, Recipe
from .patch import EVERY_RELEASE, Affected, Patch


def keep_aliases(recompute: Call, hooks: object) -> None:
    """torch already keeps an alias of each weight that trains."""
    recompute.proceed()
    gathering.save_aliases(hooks)


PATCH = Patch(
    name="frozen-recompute",
    summary="The backward raises CheckpointError, because the recomputed weights have the shape [0].",
    affects=(Affected((">=0.12.3,<=0.19.2",), "ZeRO-3", lambda run: run.family is Family.ZERO3),),
    precondition="a non-reentrant checkpoint has frozen weights, as with LoRA",
    precaution=True,
    process_hooks=(process.RECOMPUTE.on(keep_aliases),),
    harm=Harm.CRASH,
    always_affects=(
        Affected(EVERY_RELEASE, "LoRA with that checkpoint", lambda run: run.recipe == Recipe(True, True)),
    ),
    often_affects=(
        Affected(
            EVERY_RELEASE,
            "the checkpointing is non-reentrant and covers frozen weights, which the recipe leaves open",
            lambda run: False not in (run.recipe.lora, run.recipe.non_reentrant),
        ),
    ),
)
