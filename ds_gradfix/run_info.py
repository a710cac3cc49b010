"""What a plan needs to know about a run. A live engine and a config file both reduce to this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, Literal

from .versions import LibraryVersions

MUON = "muon"  # in Run.optimizer: DeepSpeed's own, which leaves the orthogonalising to the wrappers

Precision = Literal["fp32", "fp16", "bf16"]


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
        """From the name of its class, or of its type in a config."""
        by_name = {"onebitadam": cls.ONEBIT, "onebitlamb": cls.ONEBIT, "zerooneadam": cls.ZERO_ONE}
        return cls.MUON if "muon" in name.lower() else by_name.get(name.lower(), cls.ORDINARY)

    @property
    def compresses(self) -> bool:
        return self in (OptimizerKind.ONEBIT, OptimizerKind.ZERO_ONE)


class Role(Enum):
    """What a patch does for a step. Others refer to it by this, and never by its name."""

    ACCUMULATE = auto()  # keeps the sum over the micro-batches
    CLEAR_STALE = auto()  # zeroes the gradients that this step has not written
    HOLD_FROZEN = auto()
    RESCALE_REDUCTION = auto()  # changes a gradient on its way into a reduction
    EQUAL_NORMS = auto()  # makes all ranks compute the same norm
    WHOLE_NORM = auto()  # takes it over all ranks' parts of the model
    SKIP = auto()  # lets the rules skip a step
    DEFER_GROWTH = auto()  # of the loss scale
    UPDATE_SCALE = auto()  # calls DeepSpeed's update of the loss scale
    DIVIDE_LOSS = auto()  # by the accumulation steps, if the call asks for that
    ORTHOGONALISE = auto()  # for Muon, in the inner step
    LOAD_WEIGHTS = auto()  # brings a checkpoint's weights into the model or its masters
    SUM_OVER_SEQUENCE = auto()  # insists that sequence-parallel ranks add up their gradients


class Harm(IntEnum):
    """What a defect does to a run that meets it."""

    REPORT = auto()  # the updates are right, and a logged number is not
    SLIGHT = auto()  # rounding, or a single step now and then
    WRONG = auto()  # the updates are not those that were asked for
    RUIN = auto()  # next to nothing is learnt, or what was learnt is lost


class Symptom(Enum):
    """How a fault looks to the audit. A patch lists those of its defect, and a finding then names it."""

    LOSS_SCALE = auto()  # the gradient is off by that factor
    ACCUMULATION_COUNT = auto()  # by that one
    UNCLIPPED = auto()
    SCALE = auto()  # by another factor
    MICRO_BATCHES = auto()  # some count too much or too little
    REDUCTION = auto()  # the ranks' parts are not averaged
    MISSING = auto()  # no gradient reaches the optimizer
    STALE = auto()  # an earlier step's gradient does
    NONFINITE = auto()
    OTHER = auto()  # a wrong gradient without a pattern
    NORM = auto()
    FROZEN = auto()  # a frozen parameter moves
    EARLY_STEP = auto()  # the optimizer is stepped before the training begins
    UPDATE = auto()
    MUON_SIZE = auto()
    LEAP = auto()  # a step far beyond the rate
    COPIES = auto()  # tensor-parallel ranks give one weight different gradients
    FIRST_RATE = auto()  # the first step runs ahead of the warm-up
    EDIT = auto()  # a step undoes a change to the weights
    RATE = auto()
    RESUME = auto()
    CLIP_LIMIT = auto()
    ORDER = auto()  # of the reductions
    STEPS = auto()  # the framework's are not the engine's


class Feature(Enum):
    """What only the model or the script shows, and no config. Each value completes "if ..."."""

    AMSGRAD = "the script's optimizer has amsgrad"
    EARLY_GRADIENT_EDIT = "the script sets a gradient before a step's last backward"
    FP8_WEIGHTS = "the model stores weights in fp8"
    GROUP_SETTINGS = "model_parameters holds groups with settings of their own"
    HEAD_NORMS = "the attention has a q_norm or a k_norm, as Qwen3's does"
    LOCAL_GRADIENT_EDIT = "the script calls safe_set_local_grad"
    OTHER_ENGINE = "the loss passes through a second engine that accumulates"
    OWN_SCHEDULER = "the script also passes a scheduler"
    ROUNDED_BUFFER = "the model lists a buffer to be kept in fp32"
    SEQUENCE_EXCHANGE = "the model has a DistributedAttention"
    SEQUENCE_EXCHANGE_BATCH_FIRST = "a DistributedAttention takes the batch first"
    SEVERAL_NODES = "the job has several nodes, with several GPUs each"
    TILED_COMPUTE = "the model uses TiledMLP or SequenceTiledCompute"
    TILED_LOSS = "the loss is a TiledFusedLogitsLoss"
    TOP_K_GATE = "DeepSpeed's MoE layers route a token to more than 2 experts, and drop tokens"
    WEIGHT_EDIT = "the script writes to the weights"
    ZERO_INIT = "the model is built under zero.Init, as Trainer does for ZeRO-3"


@dataclass(frozen=True)
class Framework:
    """Trainer, or a loop of the script's own under accelerate."""

    is_trainer: bool
    library_versions: LibraryVersions
    accumulation_steps: int = 1  # those that it would take without DeepSpeed
    own_step: bool = False  # Trainer's training_step is overridden
    count_is_lost: bool = False  # it accumulates, and DeepSpeed's config has no count

    @property
    def name(self) -> str:
        return "Trainer" if self.is_trainer else "accelerate"


@dataclass(frozen=True)
class Run:
    """The accumulation steps and the clipping can change while it trains. The plan is then made anew."""

    release: str
    family: Family
    stage: int = 0
    precision: Precision = "fp32"  # of the weights
    dynamic_loss_scale: bool = False
    accumulation_steps: int = 1
    accumulation_precision: Precision = "fp32"
    autocast: Precision | None = None  # the precision of DeepSpeed's torch_autocast
    clipping: bool = False
    offload: bool = False
    overlap_comm: bool = False
    contiguous_gradients: bool = True
    reduce_scatter: bool = True
    predivide: bool = False  # gradient_predivide_factor is not 1
    optimizer: str = ""  # lower case, as in the config: adam, muon, onebitadam, ...
    pipeline: bool = False
    moe: bool = False
    tensor_parallel: bool = False
    sequence_parallel: bool = False
    routed_experts: bool = False  # ordinary modules, and not DeepSpeed's MoE layers
    framework: Framework | None = None
    # Two runs that differ only in these count as the same.
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    features: frozenset[Feature] | None = field(default=frozenset(), compare=False)  # None where only a config is known
    initial_lrs: tuple[float, ...] = field(default=(), compare=False)  # of the groups, before any scheduler

    def setting(self, path: str, default: Any = None) -> Any:
        """From the config, by a path such as "scheduler.type"."""
        value: Any = self.config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return default if value is None else value

    def exceeds(self, path: str, bound: float) -> bool:
        """False for "auto"."""
        return isinstance(value := self.setting(path), (int, float)) and value > bound

    @property
    def kind(self) -> OptimizerKind:
        return OptimizerKind.of(self.optimizer)

    @property
    def quantizes_weights(self) -> bool:
        """As ZeRO++ does, for each gather."""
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
