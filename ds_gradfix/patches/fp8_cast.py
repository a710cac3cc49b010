"""The engine casts every floating-point tensor to half precision, also those that are stored in fp8."""

from ..compat import own_dtypes
from ..compat.hooks import Call, points, process
from ..compat.hooks.process_calls import PlaceModel
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import HALF_FAMILIES, Feature
from ..utils.lazy import torch
from .patch import Affected, Patch


def pass_as_bytes(place: PlaceModel, engine: object) -> object:
    """Bytes are not cast, and every backend can broadcast them."""
    dtypes = {slot: getattr(*slot).dtype for slot in own_dtypes.stored_in_fp8(engine, place.model)}
    for tensor in (getattr(*slot) for slot in dtypes):
        tensor.data = tensor.data.view(torch.uint8)
    place.acted(dtypes)
    try:
        return place.proceed()
    finally:
        for slot, dtype in dtypes.items():
            getattr(*slot).data = getattr(*slot).data.view(dtype)


def suit_the_wrapper(build: Call, adapter: OptimizerAdapter) -> object:
    """A script may have given the frozen weights to its optimizer as well."""
    for group in adapter.engine.user_optimizer.param_groups:
        if adapter.family in HALF_FAMILIES:  # These step all that they are given, so they need the cast.
            for param in filter(own_dtypes.is_fp8, group["params"]):
                param.data = param.data.to(adapter.engine.weight_dtype)
        else:  # The others leave frozen weights out, but only after they have taken their dtype from the first.
            group["params"] = sorted(group["params"], key=own_dtypes.is_fp8)
    return build.proceed()


PATCH = Patch(
    name="fp8-cast",
    summary="Weights that are stored in fp8 are cast to half precision, which breaks kernels that read them as fp8.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.7",),
            "fp16 or bf16 with fp8 weights, without ZeRO-3",
            lambda run: run.precision != "fp32" and run.stage < 3,
            [points.OPTIMIZER_INIT.on(suit_the_wrapper)],
            feature=Feature.FP8_WEIGHTS,
        ),
    ),
    process_hooks=(process.PLACE_MODEL.on(pass_as_bytes),),
)
