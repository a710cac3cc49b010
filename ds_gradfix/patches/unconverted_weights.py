"""Under ZeRO-3, one version of transformers loads only the weights that it has converted, such as fused experts."""

from ..compat.hooks import process
from ..compat.hooks.process_calls import ConvertWeights
from ..run_info import Family, Harm
from .patch import EVERY_RELEASE, Affected, Patch


def keep_the_others(convert: ConvertWeights, nothing: None) -> object:
    given, mapping = dict(convert.state), convert.mapping  # The conversion empties its argument.
    converted = convert.proceed()
    renamings = [each for each in mapping if not hasattr(each, "operations")]
    if isinstance(converted, dict) and len(renamings) < len(mapping):
        convert.state, convert.mapping = given, renamings  # With nothing to convert, it keeps all that the model has.
        lost = {name: weight for name, weight in convert.proceed().items() if name not in converted}
        converted.update(lost)
        convert.acted(lost)
    return converted


PATCH = Patch(
    name="unconverted-weights",
    summary="from_pretrained() loads only an MoE model's experts, and leaves the other weights random.",
    affects=(
        Affected(EVERY_RELEASE, "ZeRO-3", lambda run: run.family is Family.ZERO3, libraries=("transformers==5.0.0",)),
    ),
    precondition="transformers converts some of the checkpoint's weights, as it does for a mixture of experts",
    process_hooks=(process.CONVERT_WEIGHTS.on(keep_the_others),),
    harm=Harm.RUIN,
)
