"""Draws seeded random cases, and tells whether patched DeepSpeed agrees with plain PyTorch in them."""

from __future__ import annotations

import random
from dataclasses import replace
from math import inf, nan
from typing import Any

from ds_gradfix.compat.schedules import WARMUPS
from ds_gradfix.patches import NOTICES_AND_STOPS
from ds_gradfix.verify.harness.outcome import LOUD, Outcome, Problem, fails_as_stock
from ds_gradfix.verify.harness.plugin import AUDITED
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios import CLIP
from ds_gradfix.versions import within

from .matrix import patched_verdict

# A notice would excuse whatever else is wrong in its run.
SEARCHED = {**AUDITED, "disable": [each.name for each in NOTICES_AND_STOPS]}
_SECONDS = 30
_LAYERS = ("stem", "early", "optional", "middle", "head")
_FAULTY = ("stem.bias", "early.weight", "optional.weight", "middle.bias", "head.weight")


def draw_case(seed: int, release: str) -> Case:
    """The same seed gives the same case."""
    chance = random.Random(seed)
    while not is_valid(case := _draw(chance, seed), release):
        pass
    return case


def _draw(chance: random.Random, seed: int) -> Case:
    def sometimes(probability: float, *values: Any, otherwise: Any = None) -> Any:
        return chance.choice(values) if chance.random() < probability else otherwise

    def options(**choices: tuple[Any, ...]) -> dict[str, Any]:
        return {key: chance.choice(values) for key, values in choices.items() if chance.random() < 0.2}

    def layers(probability: float) -> tuple[str, ...]:
        return sometimes(probability, tuple(sorted(chance.sample(_LAYERS, chance.choice((1, 2))))), otherwise=())

    split = sometimes(0.45, "pipeline", "pipeline", "experts", "experts", "tensor_parallel")
    accumulation = chance.choice((1, 1, 2, 3, 4))
    faulty = (*_FAULTY, "mixture.experts.3.weight", "mixture.experts.0.bias") if split == "experts" else _FAULTY
    fault = InjectedFault(
        chance.choice((nan, inf, -inf, 1e25)),
        step=chance.choice((0, 1)),
        rank=chance.choice((0, -1)),
        param=chance.choice(faulty),
        element=chance.choice((0, -1)),
        micro=sometimes(0.5, *range(accumulation)) if split != "pipeline" else None,
    )
    case = Case(
        stage=chance.choice((0, 0, 1, 1, 2, 2, 3, 3)),
        precision=chance.choice(("fp32", "fp16", "bf16")),
        fused=chance.random() < 0.4,
        offload=chance.random() < 0.3,
        ranks=chance.choice((1, 2, 2, 2, 3, 4)),
        steps=4,
        seed=seed,
        optimizer=chance.choice(("sgd", "momentum", "adam")),
        weight_decay=sometimes(0.3, 0.01, otherwise=0.0),
        groups=chance.choice((1, 2, 3)),
        clip=chance.choice((0.0, CLIP, 10.0)),
        scale_window=chance.choice((None, 1, 2, 100)),
        accumulation=accumulation,
        boundaries=sometimes(0.6, "manual", "no_sync", "trainer", "unconfigured", "repeated", otherwise="auto"),
        accumulation_dtype=sometimes(0.25, "fp32"),
        communication_dtype=sometimes(0.2, "fp32", "bf16", "fp16"),
        autocast=sometimes(0.25, "fp16", "bf16"),
        loss=sometimes(0.5, "outside", "penalty", "twice", otherwise="inside"),
        frozen=layers(0.25),
        frozen_group=chance.random() < 0.4,
        frozen_later=layers(0.35),
        frozen_during=sometimes(0.6, "first_micro", "last_micro", "after_backward", otherwise="step"),
        unused=sometimes(0.4, "step", "first_micro", "last_micro", "rank", "random", "random", "always"),
        routed=chance.random() < 0.2,
        tied=chance.random() < 0.2,
        empty_param=chance.random() < 0.1,
        checkpointing=sometimes(0.2, "reentrant", "nonreentrant"),
        fault=sometimes(0.35, fault),
        zero_loss_at=sometimes(0.08, 0, 2),
        resume_at=sometimes(0.35, 2),
        resume_clip=chance.choice((None, CLIP / 2)),
        zero=options(
            reduce_bucket_size=(16, 100, 1000),
            contiguous_gradients=(False,),
            reduce_scatter=(False,),
            overlap_comm=(True, False),
            use_multi_rank_bucket_allreduce=(False,),
            round_robin_gradients=(True,),
            sub_group_size=(30,),
        ),
        config=options(gradient_predivide_factor=(2.0, 3.0), prescale_gradients=(True,)),
        **({split: 2} if split else {}),  # type: ignore[arg-type]
    )
    if case.resume_at:
        load = sometimes(0.6, "weights", "module", "universal", otherwise="whole")
        case = replace(case, load=load, earlier_tag=chance.random() < 0.3, saved_ranks=sometimes(0.3, 1, 2, 3))
        case = replace(case, optimizer="adam") if load == "universal" else case
    scheduler = sometimes(0.3, *WARMUPS, "inherited")
    case = replace(case, scheduler=scheduler, edit_at=sometimes(0.25, 0, 1, 2, 3), edit=chance.choice(("set", "swap")))
    if case.pipeline:  # No script runs between its backwards.
        return case
    zero_grad = sometimes(0.35, "engine", "model", "wrapper", "optimizer")
    discards = zero_grad is not None and chance.random() < 0.5
    return replace(case, zero_grad=zero_grad, discards=discards, script_clips=case.stage > 0 and chance.random() < 0.25)


def is_valid(case: Case, release: str) -> bool:
    """Is false for what the release refuses or lacks, and for what hangs or is stopped. It hides no wrong update."""
    split = case.pipeline or case.experts or case.tensor_parallel
    half = case.precision != "fp32"
    wide_accumulation = half and case.accumulation_dtype == "fp32"
    scattering = case.zero.get("reduce_scatter", True)
    refused = (
        case.discards and not case.zero_grad,
        case.script_clips and (case.pipeline or not case.stage),
        # BF16_Optimizer has no zero_grad() there.
        case.zero_grad == "wrapper" and case.precision == "bf16" and case.stage < 2 and within(release, "<0.16.5"),
        case.pipeline and case.frozen_during != "step",
        split and case.ranks % split,
        case.stage == 0 and case.offload,
        case.stage == 0 and wide_accumulation and (case.precision == "fp16" or within(release, ">=0.18.0")),
        case.autocast and (half or within(release, "<0.17.2") or case.pipeline or case.experts),
        case.autocast == "fp16" and case.stage == 0 and within(release, "<0.18.0"),  # The plugin stops it.
        case.communication_dtype == "bf16" and within(release, "<0.14.0"),
        case.boundaries == "no_sync" and within(release, "<0.16.0"),
        case.pipeline and (case.stage > 1 or case.boundaries != "auto" or case.loss != "inside"),
        case.pipeline and (case.checkpointing or case.unused in ("first_micro", "last_micro", "random")),
        case.pipeline and case.fault and case.fault.micro is not None,
        case.experts and (case.stage == 3 or (case.stage and not scattering)),
        case.experts and case.stage == 2 and not case.zero.get("contiguous_gradients", True),
        case.stage >= 2 and scattering and case.config.get("prescale_gradients"),
        case.stage >= 2 and scattering and "gradient_predivide_factor" in case.config,
        # A weight is only whole inside its own layer's forward.
        case.stage == 3 and case.loss == "penalty",
        # ZeRO takes each group's norm across the pipeline stages, so all stages need the same groups.
        case.pipeline and case.stage and case.frozen_group and len({each in _LAYERS[:3] for each in case.frozen}) == 1,
        # ZeRO-3 gathers in the order of use, so all ranks must use the same layers.
        case.stage == 3 and _ranks_part(case),
        # A reduction that comes at another moment on each rank may cross an all-to-all.
        case.experts and (case.routed or (case.stage and _ranks_part(case))),
    )
    return not any(refused) and _can_resume(case, release)


def _ranks_part(case: Case) -> bool:
    return case.routed or case.unused in ("rank", "random")


def _can_resume(case: Case, release: str) -> bool:
    split, resized = case.pipeline or case.experts or case.tensor_parallel, case.saved_ranks not in (None, case.ranks)
    bf16_optimizer = case.precision == "bf16" and case.stage == 0 and within(release, "<0.17.6")
    bf16_optimizer |= (case.precision, case.stage, case.accumulation_dtype) == ("bf16", 1, "fp32")
    refused = (
        case.saved_ranks is not None and (split or case.saved_ranks == case.ranks),
        resized and case.load == "whole" and (case.stage or bf16_optimizer),
        resized and case.stage == 3 and case.load != "universal" and within(release, ">=0.19.9"),
        # The converter takes ZeRO's Adam state, and nothing that is split.
        case.load == "universal" and (split or not case.stage or case.optimizer != "adam"),
        case.load == "universal" and within(release, "<0.14.5" if case.stage == 3 else "<0.14.1"),
        case.scheduler == "inherited" and within(release, "<0.17.2"),  # That is the defect default-max-rate.
    )
    return not any(refused)


def classify(case: Case) -> tuple[str, Outcome]:
    """Runs the case patched, and returns the kind of result with the outcome.

    A wrong run is "silent" or "warned of". A crash or a hang is "broken by the plugin", unless "stock fails too" in the
    same way. The live audit also judges every step. A right run to which it objects is "accused".
    """
    outcome = run_trial(case, SEARCHED, seconds=_SECONDS)
    if outcome.verdict == "right" and _must_not_show_resume(case):
        unbroken = run_trial(replace(case, resume_at=None, load="whole"), SEARCHED, seconds=_SECONDS)
        if unbroken.verdict == "right" and unbroken.digest != outcome.digest:
            outcome.problems.append(Problem("update", "the run does not end on the bits of one that never stopped"))
    if outcome.verdict == "right":
        return "accused" if outcome.findings or outcome.audit_failed else "right", outcome
    if outcome.verdict in LOUD:
        stock = run_trial(case, None, seconds=_SECONDS)
        return "stock fails too" if fails_as_stock(outcome, stock) else "broken by the plugin", outcome
    return "warned of" if patched_verdict(outcome) == "warned" else "silent", outcome


def _must_not_show_resume(case: Case) -> bool:
    same_run = case.saved_ranks is None and case.resume_clip is None
    # The ranks agree on their order anew, and on three of them that can change the last bits of a sum.
    same_run &= not (case.stage and case.ranks > 2 and (case.routed or case.unused))
    return case.resume_at is not None and case.load in ("whole", "universal") and same_run
