"""A router with k over 2 ranks an expert's tokens by their logits, and gives a 0 to those that have not chosen it.

So a token with a negative logit loses its place to one that does not want it. Probabilities are all above that 0.
"""

from ..compat.experts import softmax_left_out
from ..compat.hooks import process
from ..compat.hooks.process_calls import TopKGating
from .patch import Affected, Patch


def rank_by_probability(gating: TopKGating, _: None) -> object:
    if not gating.drops_tokens or gating.drop_policy != "probs":
        return gating.proceed()
    gating.logits = gating.logits.softmax(1)
    with softmax_left_out():
        return gating.proceed()


PATCH = Patch(
    name="top-k-capacity",
    summary="The router fills each expert's capacity by raw logits, so most tokens reach no expert.",
    affects=(Affected((">=0.15.0,<=0.18.9",), "a mixture of experts", lambda run: run.moe, exact=True),),
    precondition="DeepSpeed's MoE layers route a token to more than 2 experts, and drop tokens",
    precaution=True,
    process_hooks=(process.TOP_K_GATING.on(rank_by_probability),),
)
