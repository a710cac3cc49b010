"""Without ZeRO, DeepSpeed unscales and clips through `.data`, which leaves a sparse gradient as it is."""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Clip, CombineNorms
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.optimizers.half import HalfAdapter, UnfusedAdapter
from ..compat.optimizers.plain import PlainAdapter
from ..run_info import Family, Symptom
from . import _whole_norm
from .patch import EVERY_RELEASE, Affected, Patch


def _any_is_sparse(adapter: OptimizerAdapter) -> bool:
    """Pipeline stages could disagree on this. They all get the whole model's norm anyway."""
    return not adapter.engine.is_pipeline and any(each.values.is_sparse for each in adapter.step.gradients())


def clip_if_sparse(clip: Clip, adapter: PlainAdapter) -> object:
    return _whole_norm.clip_by_whole_norm(clip, adapter) if _any_is_sparse(adapter) else clip.proceed()


def measure_if_sparse(combine: CombineNorms, adapter: HalfAdapter) -> object:
    return _whole_norm.supply_whole_norm(combine, adapter) if _any_is_sparse(adapter) else combine.proceed()


def unscale_and_clip(step: Call, adapter: UnfusedAdapter) -> object:
    """It is recomputed from the model's gradient, so a release that does unscale it is left right."""
    for piece in adapter.master_slices:
        gradient = piece.param.grad
        if gradient is not None and gradient.is_sparse and piece.master.grad is not None:
            factor = adapter.step.clip_factor(adapter.step.norms()[0] or 0.0) / adapter.step.loss_scale
            piece.master.grad = gradient.to(piece.master.dtype) * factor
    return step.proceed()


PATCH = Patch(
    name="sparse-gradients",
    summary="A sparse gradient is not clipped, and in fp16 keeps its loss scale.",
    affects=(
        Affected(
            _whole_norm.RELEASES_THAT_CLIP,
            "fp32 without ZeRO, with clipping",
            lambda run: run.family is Family.PLAIN and run.clipping,
            [points.PLAIN_CLIP.on(clip_if_sparse)],
            name="plain",
        ),
        Affected(
            EVERY_RELEASE,
            "FP16_UnfusedOptimizer",
            lambda run: run.family is Family.UNFUSED,
            [points.HALF_NORM.on(measure_if_sparse), points.INNER_STEP.on(unscale_and_clip, only=UnfusedAdapter)],
            name="unfused",
        ),
    ),
    precondition="an embedding has sparse=True",
    symptoms=(Symptom.UNCLIPPED, Symptom.NORM),
)
