"""The facts about a run that the plan needs. They are read from a live engine, or from a config file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, Literal

from .versions import LibraryVersions

MUON = "muon"  # In Run.optimizer, this is DeepSpeed's own Muon, which leaves the orthogonalising to the wrappers.

Precision = Literal["fp32", "fp16", "bf16"]
Config = Mapping[str, Any]


class Family(Enum):
    """The class that DeepSpeed wraps around the user's optimizer."""

    PLAIN = "no wrapper"
    FUSED = "FP16_Optimizer"
    UNFUSED = "FP16_UnfusedOptimizer"
    BF16 = "BF16_Optimizer"
    ZERO12 = "ZeRO-1/2"
    ZERO3 = "ZeRO-3"


ZERO_FAMILIES = (Family.ZERO12, Family.ZERO3)
HALF_FAMILIES = (Family.FUSED, Family.UNFUSED)


class OptimizerKind(Enum):
    """The inner optimizers that DeepSpeed treats differently from the rest."""

    ORDINARY = auto()
    MUON = auto()
    ONEBIT = auto()  # 1-bit Adam and 1-bit LAMB
    ZERO_ONE = auto()  # 0/1 Adam

    @classmethod
    def of(cls, name: str) -> OptimizerKind:
        """Takes the name of the optimizer's class, or its type in a config."""
        by_name = {"onebitadam": cls.ONEBIT, "onebitlamb": cls.ONEBIT, "zerooneadam": cls.ZERO_ONE}
        return cls.MUON if "muon" in name.lower() else by_name.get(name.lower(), cls.ORDINARY)

    @property
    def compresses(self) -> bool:
        return self in (OptimizerKind.ONEBIT, OptimizerKind.ZERO_ONE)


class Role(Enum):
    """What a patch does for a step. Other code refers to a patch by its role, and never by its name."""

    ACCUMULATE = auto()  # It keeps the sum over the micro-batches.
    WIDEN_SUM = auto()  # It converts that sum to the dtype that the config asks for.
    CLEAR_STALE = auto()  # It zeroes the gradients that this step has not written.
    FIND_UNUSED = auto()  # It finds the trainable parameters that no rank has a gradient for.
    PRESERVE_FROZEN = auto()  # It leaves the frozen and the unused parameters out of the step.
    ORDER_STREAMS = auto()  # It orders the streams that fill and reduce ZeRO-1/2's buckets.
    RESCALE_REDUCTION = auto()  # It changes a gradient on its way into a reduction.
    EQUAL_NORMS = auto()  # It makes all ranks compute the same norm.
    WHOLE_NORM = auto()  # It takes the norm over all ranks' parts of the model.
    SKIP = auto()  # It lets the rules skip a step.
    DEFER_GROWTH = auto()  # It delays the growth of the loss scale until the step is over.
    DEFER_UPDATE = auto()  # It puts accelerate's update off, and hides the gradients from the script meanwhile.
    UPDATE_SCALE = auto()  # It calls DeepSpeed's update of the loss scale.
    DIVIDE_LOSS = auto()  # It divides the loss by the accumulation steps, if the call asks for that.
    ORTHOGONALISE = auto()  # It computes Muon's update in the inner optimizer's step.
    PREPARE = auto()  # It has the framework build the engine.
    LOAD_WEIGHTS = auto()  # It brings a checkpoint's weights into the model or the master weights.
    SUM_OVER_SEQUENCE = auto()  # It insists that sequence-parallel ranks add up their gradients.


class Harm(IntEnum):
    """What a defect does to a run that meets it."""

    REPORT = auto()  # The updates are right, but a logged number is not.
    SLIGHT = auto()  # It costs some rounding, or a single step now and then.
    WRONG = auto()  # The updates are not those that were asked for.
    CRASH = auto()  # The run hangs, or ends with an error.
    RUIN = auto()  # Next to nothing is learnt, or what was learnt is lost.


class Symptom(Enum):
    """How a fault looks to the audit. A finding names the patches that list its symptom."""

    LOSS_SCALE = auto()  # The gradient is off by the loss scale.
    ACCUMULATION_COUNT = auto()  # The gradient is off by the number of accumulation steps.
    UNCLIPPED = auto()
    SCALE = auto()  # The gradient is off by some other factor.
    MICRO_BATCHES = auto()  # Some micro-batches count too much or too little.
    CLEARING = auto()  # They do so in a step in which the script has called zero_grad().
    REDUCTION = auto()  # The ranks' gradients are not averaged.
    MISSING = auto()  # No gradient reaches the optimizer.
    STALE = auto()  # An earlier step's gradient reaches the optimizer.
    NONFINITE = auto()
    OTHER = auto()  # The gradient is wrong, and shows no known pattern.
    ROUNDED_REDUCTION = auto()  # The sum over the ranks loses much to rounding.
    ROUNDED_SUM = auto()  # Some other sum does, or loses more than its configured dtype would.
    NORM = auto()
    FROZEN = auto()  # A frozen parameter moves.
    UNUSED = auto()  # A parameter that no rank has used moves.
    EARLY_STEP = auto()  # The optimizer is stepped before the training begins.
    UPDATE = auto()
    GATHER = auto()  # A rank computes with other weights than the ranks' parts make up.
    MUON_SIZE = auto()
    LEAP = auto()  # A step is far larger than the learning rate allows.
    COPIES = auto()  # Tensor-parallel ranks give one weight different gradients.
    FIRST_LEARNING_RATE = auto()  # The first step's learning rate ignores the warm-up.
    EDIT = auto()  # A step undoes a change to the weights.
    LEARNING_RATE = auto()  # The learning rate does not follow the scheduler.
    RESUME = auto()
    CLIP_LIMIT = auto()
    SCRIPTS_LIMIT = auto()  # The gradient is larger than the script's own clipping allows.
    ORDER = auto()  # The ranks reduce their gradients in different orders.
    STEPS = auto()  # The framework and the engine disagree on when to step.


class Feature(Enum):
    """A runtime feature, which only the model or the script shows, and no config. Each value completes "if ..."."""

    AMSGRAD = "the script's optimizer has amsgrad"
    AVERAGED_SEQUENCE = "the script passes a Megatron-style mpu"
    BARE_BACKWARD = "the script calls loss.backward() in place of engine.backward(loss), and reduces nothing itself"
    BARE_BACKWARD_PAST_OUTPUT = "a bare loss.backward() does not reach each weight through exactly one engine output"
    UNMANAGED_EDIT = "the script sets a gradient without managed accumulation"
    FP32_BUFFERS = "the model has one of transformers' rotary modules"
    FP8_WEIGHTS = "the model stores frozen weights in fp8"
    GROUP_SETTINGS = "model_parameters holds groups with settings of their own"
    HEAD_NORMS = "the attention has a q_norm or a k_norm, as Qwen3's does"
    IGNORED_CLIPPING = "the script clips by value, by another norm or only some parameters, and nothing else clips"
    LISTED_BUFFER = "the model lists a buffer to be kept in fp32"
    OTHER_ENGINE = "the loss passes through a second engine that accumulates"
    OWN_CLIP_LIMIT = "the script calls clip_grad_norm_ with a limit of its own"
    OWN_SCHEDULER = "the script also passes a scheduler"
    RESUME = "the run resumes"
    ROPE_UNDER_INIT = "one of transformers' rotary modules is built under zero.Init"
    SEVERAL_NODES = "the job has several nodes, with several GPUs each"
    STRIDED_WEIGHT = "a weight that trains is not contiguous"
    TWO_COUNTS = "the script gives the Accelerator another gradient_accumulation_steps than DeepSpeed gets"
    WEIGHT_EDIT = "the script changes the weights after initialize()"
    ZERO_INIT = "the model is built under zero.Init, as Trainer does for ZeRO-3"


@dataclass(frozen=True)
class Framework:
    """The facts about Trainer, or about the script's own training loop under accelerate."""

    is_trainer: bool
    library_versions: LibraryVersions
    accumulation_steps: int = 1  # It would take these without DeepSpeed.
    own_step: bool = False  # A subclass overrides Trainer's training_step.
    own_loop: bool = False  # The script has replaced Trainer's whole training loop.
    count_is_lost: bool = False  # It accumulates, but DeepSpeed's config has no gradient_accumulation_steps.
    # These are Trainer's lr_scheduler_type and optim. Each is empty if it is unknown, or is left at its default.
    schedule: str = ""
    optim: str = ""

    @property
    def name(self) -> str:
        return "Trainer" if self.is_trainer else "accelerate"


@dataclass(frozen=True)
class Recipe:
    """What a recipe tells `check` about the model and the Trainer. None means that the recipe does not settle it."""

    lora: bool | None = False
    non_reentrant: bool | None = False  # It has gradient checkpointing, with use_reentrant=False.
    schedule: str = ""  # These two are as in Framework.
    optim: str = ""


def name_stage(stage: int | None) -> str:
    return f"ZeRO-{stage}" if stage else "no ZeRO"


def lookup(config: Config, path: str, default: Any = None) -> Any:
    """Returns the value at a dotted path, such as "scheduler.type", or `default` if it is absent or null."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return default if value is None else value


@dataclass(frozen=True)
class Run:
    """The facts about one engine's run.

    The accumulation steps, the clipping and the runtime features can change while it trains. The plan is then remade.
    """

    release: str
    family: Family
    stage: int = 0
    precision: Precision = "fp32"  # This is the precision of the weights.
    dynamic_loss_scale: bool = False
    accumulation_steps: int = 1
    accumulation_precision: Precision = "fp32"
    autocast: Precision | None = None  # This is the precision of DeepSpeed's torch_autocast.
    clipping: bool = False
    offload: bool = False
    overlap_comm: bool = False
    contiguous_gradients: bool = True
    reduce_scatter: bool = True
    predivide: bool = False  # gradient_predivide_factor is not 1.
    optimizer: str = ""  # It is in lower case, such as adam, muon or onebitadam.
    pipeline: bool = False
    moe: bool = False
    tensor_parallel: bool = False
    sequence_parallel: bool = False
    framework: Framework | None = None
    recipe: Recipe = Recipe()
    # Two runs that differ only in these count as the same.
    config: Config = field(default_factory=dict, compare=False, repr=False)
    features: frozenset[Feature] | None = field(default=frozenset(), compare=False)  # A config alone gives None.
    initial_lrs: tuple[float, ...] = field(default=(), compare=False)  # These precede any scheduler's change.

    def setting(self, path: str, default: Any = None) -> Any:
        return lookup(self.config, path, default)

    def is_on(self, path: str) -> bool:
        """A value of "auto" counts as off."""
        return self.setting(path) is True

    def exceeds(self, path: str, bound: float) -> bool:
        """A value of "auto" exceeds no bound."""
        return isinstance(value := self.setting(path), (int, float)) and value > bound

    @property
    def hpz(self) -> bool:
        return self.exceeds("zero_optimization.zero_hpz_partition_size", 1)

    @property
    def kind(self) -> OptimizerKind:
        return OptimizerKind.of(self.optimizer)

    @property
    def quantizes_weights(self) -> bool:
        """Whether ZeRO++ quantizes the weights for each gather."""
        return self.family is Family.ZERO3 and bool(self.setting("zero_optimization.zero_quantized_weights"))

    @property
    def backwards_in_a_step(self) -> int:
        """From accelerate 1.8, Trainer accumulates by its own count where the config has none."""
        if self.framework and self.framework.is_trainer and not self.framework.library_versions.meets("accelerate<1.8"):
            return self.framework.accumulation_steps
        return self.accumulation_steps

    @property
    def under_trainer(self) -> bool:
        return self.framework is not None and self.framework.is_trainer

    @property
    def library_versions(self) -> LibraryVersions | None:
        return self.framework.library_versions if self.framework else None
