"""What the checks share during one audited step."""

from collections.abc import Mapping, Sequence

from ..fingerprint.layout import Layout
from ..utils.types import Tensor
from .capture.window import Doubt, Window
from .host import Host


class AuditedStep:
    """It is made when the step before has ended, so that its window sees every backward."""

    def __init__(self, host: Host, first: bool) -> None:
        self.names = _in_order_of_model(host.adapter.parameters(), host.names())
        self.layout = Layout(host.adapter.engine, self.names)
        self.window = Window(host, self.layout, first)
        self.is_first, self.has_begun = first, False
        self.frozen: set[Tensor] = set()  # These were frozen throughout the step.

    def end_backwards(self) -> None:
        """Call this as DeepSpeed's step begins, before it has touched anything."""
        window = self.window
        self.has_begun = True
        window.end()
        if Doubt.INTERRUPTED not in window.doubts:
            frozen = (param for param in self.names if not param.requires_grad and param not in window.trainable)
            # Without ZeRO, a script may give a frozen parameter a gradient by hand.
            self.frozen = {param for param in frozen if window.adapter.partitioned or param.grad is None}


def _in_order_of_model(params: Sequence[Tensor], names: Mapping[Tensor, str]) -> dict[Tensor, str]:
    """The optimizer's own order may differ between ranks, as when its groups are made from sets."""
    unnamed = {param: f"parameter {index} of the optimizer" for index, param in enumerate(params)}
    named = {param: name for param, name in names.items() if unnamed.pop(param, None)}
    return {**named, **unnamed}
