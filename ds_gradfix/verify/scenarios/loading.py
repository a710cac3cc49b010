"""Scenarios for building an engine, fetching its weights and loading a checkpoint."""

import runpy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...utils.lazy import torch
from ...utils.shadow import shadowed
from ...utils.types import Module, Optimizer, Tensor
from ..harness.ranks import scratch_folder
from ..replay import checkpoints, probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import CLIP, Scenario, measured, on_family

_SHAPES = ((9,), (12,))
_FACTORS = (1.0, -0.2, 0.5, 0.8)  # Each step's gradient is multiplied by its factor.
_SAVED_AT = 2


def offload_and_reload(case: Case) -> Measured:
    from deepspeed.ops.adam import fused_adam
    from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum

    model = probe.make_model((10,), (10,))
    engine = probe.build(case, model, torch.optim.SGD(probe.one_group_each(model)[::-1]))
    probe.train(engine, [1.0, 4.0])
    with shadowed(fused_adam, FusedAdam=torch.optim.SGD):  # offload_states() accepts only that class.
        engine.offload_states(include=[OffloadStateTypeEnum.lp_params], pin_memory=False)
    engine.reload_states()
    return engine, -probe.read(engine), torch.tensor([1.0, 2.0]).repeat_interleave(10), case.tolerance


def after_zero_init(case: Case) -> Measured:
    """Loads weights as from_pretrained does. The output and the input's gradient show which ones were used."""
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=case.deepspeed_config(), dtype=torch.float32):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False))
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0), torch.no_grad():
        for param in model.parameters():
            param.copy_(torch.eye(8))
    engine = probe.build(case, model)
    inputs = torch.ones(1, 8, device=engine.device, requires_grad=True)
    engine.backward((output := engine(inputs)).sum())
    engine.step()  # The audit judges only a whole step.
    assert inputs.grad is not None
    return engine, torch.cat([output.detach(), inputs.grad]).flatten().cpu(), torch.ones(16), case.tolerance


def after_update(case: Case) -> Measured:
    """A layer norm's backward reads its weight anew. The input's gradient shows which one that was."""
    import deepspeed

    def make_model() -> Module:
        return torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.LayerNorm(8))

    def loss_of(model: Module, inputs: Tensor) -> Tensor:
        return (model(inputs) * torch.arange(8, device=inputs.device).cos()).sum()

    plain = make_model()
    with deepspeed.zero.Init(config_dict_or_path=case.deepspeed_config(), dtype=torch.float32):
        model = make_model()
    engine, optimizer = probe.build(case, model), torch.optim.SGD(plain.parameters(), lr=1)
    for _ in range(2):
        found = [torch.arange(8.0, device=device).requires_grad_() for device in (engine.device, "cpu")]
        engine.backward(loss_of(engine, found[0]))
        engine.step()
        loss_of(plain, found[1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    gradient, right = (each.grad for each in found)
    assert gradient is not None and right is not None
    return engine, gradient.cpu(), right, case.tolerance


def fetched_by_all_reduce(case: Case) -> Measured:
    """A layer's weight and bias are fetched together, and the weight's last partition is padded."""
    layer = torch.nn.Linear(3, 3)
    torch.nn.init.ones_(layer.weight)
    torch.nn.init.zeros_(layer.bias)
    engine = probe.build(case, torch.nn.Sequential(layer))
    if probe.rank() == 1:
        partitioned: list[Any] = list(layer.parameters())
        for param in partitioned:
            param.ds_tensor[-1] = 100  # This stands for whatever the allocator has left there.
    with torch.no_grad():
        return engine, engine(torch.ones(3, device=engine.device)).cpu(), torch.full((3,), 3.0), case.tolerance


def exported(case: Case) -> Measured:
    probe.train(engine := probe.build(case, probe.make_model(*_SHAPES)), _gradients(0))
    engine.save_checkpoint(str(folder := scratch_folder()))
    torch.distributed.barrier()
    export = runpy.run_path(str(folder / "zero_to_fp32.py"))["convert_zero_checkpoint_to_fp32_state_dict"]
    export(str(folder), str(target := folder / f"export{probe.rank()}"))
    weights = torch.load(target / "pytorch_model.bin")
    return engine, torch.cat(list(weights.values())), probe.read(engine), case.tolerance


def _gradients(step: int) -> list[Tensor]:
    return [torch.linspace(-1, 2, size) * _FACTORS[step] for (size,) in _SHAPES]


def _decay(step: int) -> float:
    return 0.8**step


def _resumed(first: Any, build: Callable[[int], Any]) -> Any:
    checkpoints.save_universal(first, scratch_folder())
    (engine := build(_SAVED_AT)).load_checkpoint(str(scratch_folder()), checkpoints.UNIVERSAL_TAG)
    return engine


def resumed_adam(case: Case) -> Measured:
    def built(step: int) -> Any:
        model = probe.make_model(*_SHAPES)
        with probe.cpu_adam() as adam:  # Older releases cannot load the step count of torch's Adam, a tensor.
            optimizer = adam(probe.one_group_each(model), eps=1.0)
            return probe.build(case, model, optimizer, step, mpu=checkpoints.mpu_for(case))

    steps = [_gradients(step) for step in range(_SAVED_AT + 1)]
    probe.train(first := built(0), *steps[:_SAVED_AT])
    if case.load == "universal":
        checkpoints.save_universal(first, scratch_folder())
    else:
        first.save_checkpoint(str(scratch_folder()))
    (engine := built(_SAVED_AT)).load_checkpoint(str(scratch_folder()))
    probe.train(engine, steps[_SAVED_AT])
    return engine, probe.read(engine), probe.plain_adam(_SHAPES, steps, eps=1.0), case.tolerance


def buffers(case: Case) -> Measured:
    def built(step: int) -> Any:
        model = probe.make_model((4,), (5,))
        model.register_buffer("statistic", torch.full((3,), 2.0 - step))
        with probe.cpu_adam() as adam:
            return probe.build(case, model, adam(model.parameters()), step, mpu=checkpoints.mpu_for(case))

    probe.train(first := built(0), [1.0, 1.0])
    engine = _resumed(first, built)
    return engine, engine.module.statistic.cpu(), torch.full((3,), 2.0), case.tolerance


def frozen_weights(case: Case) -> Measured:
    """The resumed script starts its frozen weight at other values, as with a head that is drawn anew."""
    saved = torch.arange(7.0)

    def built(step: int) -> Any:
        model = probe.make_model((4,), (7,))
        model.layers[1].weight.requires_grad_(False).copy_(saved - step)
        with probe.cpu_adam() as adam:
            return probe.build(case, model, adam([model.layers[0].weight]), step, mpu=checkpoints.mpu_for(case))

    probe.train(first := built(0), [1.0, 1.0])
    engine = _resumed(first, built)
    return engine, probe.read(engine)[4:], saved, case.tolerance


def swapped_groups(case: Case) -> Measured:
    """The first step after the resume shows the optimizer's learning rates, and the second the scheduler's."""

    def built(step: int) -> Any:
        groups = probe.one_group_each(model := probe.make_model(*_SHAPES))
        optimizer = torch.optim.AdamW(groups[::-1] if step else groups, eps=1.0, weight_decay=0.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, _decay)
        return probe.build(case, model, optimizer, step, lr_scheduler=schedule, mpu=checkpoints.mpu_for(case))

    steps = [_gradients(step) for step in range(len(_FACTORS))]
    probe.train(first := built(0), *steps[:_SAVED_AT])
    probe.train(engine := _resumed(first, built), *steps[_SAVED_AT:])
    return engine, probe.read(engine), probe.plain_adam(_SHAPES, steps, _decay, eps=1.0), case.tolerance


def restarted_group(case: Case) -> Measured:
    """The script starts Adam afresh for its last group, as ReLoRA does, so the groups' counts of steps differ."""

    def adam_for(model: Module) -> Optimizer:
        return torch.optim.AdamW([{"params": [param]} for param in model.parameters()], lr=1, eps=1.0)

    def restart(optimizer: Optimizer) -> None:
        for value in [*optimizer.state.values()][-1].values():
            value.zero_()

    def built(step: int) -> Any:
        return probe.build(case, model := probe.make_model(*_SHAPES), adam_for(model), step)

    adam, engine = adam_for(plain := probe.make_model(*_SHAPES)), built(0)
    for step in range(len(_FACTORS)):
        if step == 1:
            restart(adam)
            restart(engine.basic_optimizer)
        if step == _SAVED_AT:
            engine = _resumed(engine, built)
        probe.train(engine, _gradients(step))
        plain(_gradients(step)).backward()
        adam.step()
        adam.zero_grad()
    return engine, probe.read(engine), plain().detach(), case.tolerance


def build_pipeline(case: Case, step: int, lrs: tuple[float, float] = (1.0, 1.0)) -> Any:
    """Each of two stages adds its weight to the input, and counts its forwards in a buffer."""
    from deepspeed.pipe import PipelineModule

    class Shift(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(_SHAPES[0]))
            self.register_buffer("forwards", torch.zeros(1))

        def forward(self, inputs: Tensor) -> Tensor:
            self.get_buffer("forwards").add_(1)
            return inputs + self.weight

    model = PipelineModule(
        [Shift(), Shift()], 2, loss_fn=lambda output, gradient: (output * gradient).sum(), partition_method="uniform"
    )
    with probe.cpu_adam() as adam:  # Older releases cannot convert the step count of torch's Adam, which is a tensor.
        return probe.build(case, model, adam(model.parameters(), lr=lrs[model.stage_id], eps=1.0), step)


def train_pipeline(engine: Any, steps: range) -> None:
    for step in steps:
        engine.train_batch(iter([(torch.zeros(_SHAPES[0]), _gradients(step)[0])]))


def stage_lrs(case: Case) -> Measured:
    """The second stage has a learning rate of its own, as with a layer-wise decay."""
    lrs = (1.0, 0.25)
    train_pipeline(first := build_pipeline(case, 0, lrs), range(_SAVED_AT))
    # The learning rates of the resumed run must come from the checkpoint, and not from the script.
    engine = _resumed(first, lambda step: build_pipeline(case, step, (0.5, 0.5)))
    train_pipeline(engine, range(_SAVED_AT, len(_FACTORS)))
    steps = [_gradients(step)[:1] for step in range(len(_FACTORS))]
    wanted = probe.plain_adam(_SHAPES[:1], steps, lambda step: lrs[engine.stage_id], eps=1.0)
    return engine, next(engine.module.parameters()).detach().cpu(), wanted, case.tolerance


def stage_buffers(case: Case) -> Measured:
    train_pipeline(first := build_pipeline(case, 0), range(_SAVED_AT))
    engine = _resumed(first, lambda step: build_pipeline(case, step))
    return engine, next(engine.module.buffers()).cpu(), torch.full((1,), float(_SAVED_AT)), case.tolerance


_ADAM: dict[str, Any] = {"optimizer": "adam", "weight_decay": 0.1}
_HPZ = Case(stage=3, zero={"zero_hpz_partition_size": 2})
# As in a large model, the backward has to gather each weight itself.
_NOT_KEPT = ("stage3_param_persistence_threshold", "stage3_max_reuse_distance", "stage3_prefetch_bucket_size")
_REGATHERED = {**_HPZ.zero, **dict.fromkeys(_NOT_KEPT, 0)}
_FETCH = {"stage3_use_all_reduce_for_fetch_params": True, "stage3_param_persistence_threshold": 0}
_FEWER_RANKS = Case(stage=3, saved_ranks=3, resume_at=1, steps=2, load="module")
_UNIVERSAL = Case(stage=2, optimizer="adam", load="universal")
_ZERO3 = replace(_UNIVERSAL, stage=3)
PIPELINE = replace(_UNIVERSAL, stage=1, offload=True)
_OFFLOADED3 = replace(_ZERO3, offload=True)
_ELASTIC = Case(stage=2, offload=True, zero={"elastic_checkpoint": True})

SCENARIOS = [
    *(on_family("init-step", each, proves="fp16 wrappers", **_ADAM) for each in ("fused", "unfused")),
    *(on_family("init-step", each, proves="partitioned", **_ADAM) for each in ("bf16-optimizer", "zero2", "zero3")),
    measured("reload-states", "groups", offload_and_reload, Case(stage=3), ">=0.15.2"),
    *(
        on_family("resume-clip-limit", family, clip=1.0, resume_at=2, resume_clip=CLIP)
        for family in ("zero2", "bf16-optimizer", "fused", "unfused")
    ),
    measured("hpz-old-weights", "zero-init", after_update, replace(_HPZ, zero=_REGATHERED), fresh_ranks=True),
    measured("hpz-stale-copy", "zero-init", after_zero_init, _HPZ, ">=0.13.0", fresh_ranks=True),
    Scenario("hpz-stale-copy", "resume", replace(_HPZ, resume_at=1, steps=2), (">=0.13.0",)),
    *(
        on_family("resume-masters", family, proves=proves, resume_at=1, steps=2, load="weights")
        for family, proves in (("unfused", "half"), ("bf16-optimizer", "bf16"), ("zero2", "zero"))
    ),
    on_family("zero3-weights-load", "zero3", "module-only", ranks=2, resume_at=1, steps=2, load="module"),
    on_family("zero3-weights-load", "zero3", "split", ranks=2, tensor_parallel=2, resume_at=1, steps=2, load="module"),
    on_family("zero3-weights-load", "zero3", "tag", ranks=2, resume_at=1, steps=2, load="weights", earlier_tag=True),
    Scenario("zero3-weights-load", "zero3-fewer-ranks", _FEWER_RANKS, ("<=0.19.8",)),  # Later releases refuse it.
    measured("all-reduce-fetch", "zero3", fetched_by_all_reduce, Case(stage=3, zero=_FETCH), ">=0.14.3"),
    measured("universal-resume", "buffers", buffers, replace(_UNIVERSAL, offload=True), proves="buffers"),
    measured("universal-resume", "zero1-frozen", frozen_weights, PIPELINE, proves="frozen"),
    measured("universal-resume", "zero3-frozen", frozen_weights, _OFFLOADED3, ">=0.14.5", proves="frozen"),
    measured("universal-resume", "pipeline-buffers", stage_buffers, PIPELINE, proves="pipeline buffers"),
    measured("universal-resume", "pipeline-rates", stage_lrs, PIPELINE, ">=0.14.1", proves="order"),
    measured("universal-resume", "zero2-order", swapped_groups, _UNIVERSAL, ">=0.14.1", proves="order"),
    Scenario("universal-resume", "groups", replace(_ZERO3, groups=2, resume_at=2), (">=0.18.0",), proves="groups"),
    measured("universal-resume", "zero3-order", swapped_groups, _ZERO3, ">=0.18.0", proves="groups"),
    measured("universal-resume", "zero3-counts", restarted_group, _ZERO3, ">=0.18.0", proves="groups"),
    measured("export-script", "zero2", exported, Case(stage=2), ">=0.15.4,<=0.16.1"),
    measured("elastic-offsets", "zero2", resumed_adam, _ELASTIC, "<=0.13.1"),
    measured("universal-step", "zero2", resumed_adam, Case(stage=2, offload=True, load="universal")),
]
