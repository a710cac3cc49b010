"""How the checked script uses the device, beyond what its Case says."""

from __future__ import annotations

from typing import NamedTuple


class Usage(NamedTuple):
    side_layers: tuple[str, ...] = ()  # Their gradients are computed on a second stream.
    own_stream: bool = False  # The whole training loop runs on a stream other than the default one.
    scalar_param: bool = False  # One parameter is so small that a ZeRO-3 rank owns none of it.


PLAIN_USAGE = Usage()
