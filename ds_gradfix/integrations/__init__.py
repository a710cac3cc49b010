"""Hooks into other libraries, by the module whose import sets each off. None of them imports its library."""

from . import fairscale, transformers

INTEGRATIONS = {
    "transformers.trainer": transformers.integrate,
    "fairscale.nn.data_parallel.fully_sharded_data_parallel": fairscale.integrate,
}
