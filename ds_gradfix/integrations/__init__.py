"""Hooks into other libraries, by the module whose import sets each off. None of them imports its library."""

from . import accelerate, fairscale, transformers, yaml

INTEGRATIONS = {
    "transformers.trainer": transformers.integrate_trainer,
    "transformers.integrations.deepspeed": transformers.integrate_config,
    "accelerate.accelerator": accelerate.integrate,
    "fairscale.nn.data_parallel.fully_sharded_data_parallel": fairscale.integrate,
    "yaml": yaml.integrate,
}
