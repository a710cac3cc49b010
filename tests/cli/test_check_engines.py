"""What check expects of a config is what a real engine makes of it."""

import dataclasses
import itertools

import pytest

from ds_gradfix.compat import adapters, config_rules
from ds_gradfix.compat.config_keys import known_keys, release_reads
from ds_gradfix.compat.engine import Engine
from ds_gradfix.configs.possible_runs import possible_runs
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


def expected_run(config, release, **facts):
    """Return None where check says that DeepSpeed refuses the config."""
    try:
        possible = possible_runs(config, release)
    except config_rules.Refused:
        return None
    runs = [each.run for each in possible if all(facts.get(k, False) == v for k, v in each.assumed.items())]
    assert len(runs) <= 1
    return runs[0] if runs else None


@pytest.mark.parametrize(
    "case",
    [
        Case(precision="fp16", fused=True, scale_window=5, clip=1.0),
        Case(precision="bf16", fused=True),
        Case(precision="bf16", pipeline=2, accumulation=2),
        Case(stage=2, experts=2),
        Case(precision="fp16", tensor_parallel=2),
    ],
    ids=repr,
)
def test_models_and_client_optimizers(case, release):
    outcome = run_trial(dataclasses.replace(case, steps=0), None)
    facts = dict(moe=bool(case.experts), pipeline=bool(case.pipeline), tensor_parallel=bool(case.tensor_parallel))
    expected = expected_run(case.deepspeed_config(), release, fused=case.fused, **facts)
    assert outcome.run is not None, outcome.traceback
    assert dataclasses.replace(expected, optimizer=outcome.run.optimizer) == outcome.run  # No config names that class.


def configs():
    for stage, precision, dtype in itertools.product(range(4), ["fp32", "fp16", "bf16"], [None, "fp32", "bf16"]):
        if stage < 2 or dtype is None:
            yield Case(stage=stage, precision=precision, accumulation_dtype=dtype).deepspeed_config()
    yield Case(stage=1, precision="bf16", accumulation_dtype="fp32", offload=True).deepspeed_config()
    yield Case(stage=2, autocast="bf16").deepspeed_config()
    yield Case(stage=2, autocast="bf16", precision="bf16").deepspeed_config()
    yield Case(stage=2, zero={"contiguous_gradients": False, "reduce_scatter": "auto"}).deepspeed_config()
    yield Case(stage=2, zero={"cpu_offload": True, "reduce_scatter": False}).deepspeed_config()
    yield Case(stage=3, zero={"overlap_comm": False}, offload=True, accumulation=3).deepspeed_config()
    yield Case(config={"gradient_predivide_factor": 2, "optimizer": {"type": "SGD"}}).deepspeed_config()
    yield Case(stage=1, config={"optimizer": {"type": "OneBitAdam"}}).deepspeed_config()
    yield {"train_batch_size": 4, "gradient_clipping": 2, "zero_optimization": True, "bfloat16": {"enabled": True}}
    yield {"train_batch_size": 4, "fp16": {"enabled": True}}


def build_engines(configs):
    import deepspeed
    import torch

    results = []
    for config in configs:
        model = torch.nn.Linear(4, 4)
        try:
            engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        except (AssertionError, NotImplementedError):
            results.append(None)
        else:
            results.append(adapters.describe(adapters.adapter_for(Engine(engine))))
    return results


def test_defaults_wrappers_and_refusals(release):
    # DeepSpeed's own Adam would have to be compiled.
    cases = [{"optimizer": {"type": "Adam", "params": {"torch_adam": True}}, **config} for config in configs()]
    (runs,) = run_ranks(build_engines, cases, ranks=1)
    clipping = config_rules.default_clip_limit(release) > 0
    for config, run in zip(cases, runs):
        assert expected_run(config, release, clipping=clipping) == run, config


def names_in_deepspeed():
    from deepspeed.runtime import config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    asked = set()

    class Watched(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def keys(self):
            return self  # This way, `in config.keys()` is seen too.

    config.DeepSpeedConfig(Watched(train_batch_size=1))
    fields = getattr(DeepSpeedZeroConfig, "model_fields", None) or DeepSpeedZeroConfig.__fields__
    return asked, {*fields, *(each.alias for each in fields.values() if each.alias)}, config.DEEPSPEED_OPTIMIZERS


def test_known_names_are_those_of_the_release(release):
    ((top_level, zero, optimizers),) = run_ranks(names_in_deepspeed, ranks=1)
    assert "gradient_clipping" in top_level
    assert top_level <= set(known_keys(""))
    assert zero == {
        key for key in known_keys("zero_optimization") if release_reads(release, f"zero_optimization.{key}")
    }
    assert set(optimizers) <= {name.lower() for name in config_rules.OPTIMIZER_TYPES}
    assert ("onebitadam" in optimizers) == within(release, f"<={config_rules.LAST_WITH_ONEBIT}")
