"""DistributedAttention's all-to-all is right only if it splits dimension 2 and joins dimension 0."""

from ..compat.hooks import process
from ..compat.hooks.process_calls import ExchangeSequence
from .patch import Affected, Patch

_RIGHT = (2, 0)


def exchange_in_right_layout(exchange: ExchangeSequence, _: None) -> object:
    dimensions = (exchange.split, exchange.joined)
    if exchange.tensor.dim() < 3 or exchange.split == exchange.joined:
        return exchange.proceed()
    exchange.tensor, (exchange.split, exchange.joined) = exchange.tensor.movedim(dimensions, _RIGHT), _RIGHT
    return exchange.proceed().movedim(_RIGHT, dimensions).contiguous()


PATCH = Patch(
    name="sequence-exchange",
    summary="DistributedAttention mixes up samples, tokens or heads.",
    affects=(Affected((">=0.12.4,<=0.14.4",), "any config", lambda run: True, exact=True),),
    precondition="a DistributedAttention gets several samples, or on 0.14.4 takes the batch first",
    precaution=True,
    process_hooks=(process.EXCHANGE_SEQUENCE.on(exchange_in_right_layout),),
)
