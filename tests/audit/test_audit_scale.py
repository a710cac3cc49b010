"""The gradient check on many parts: simulated ranks, real ranks with many micro-batches, and the switch to fp32."""

import functools
from dataclasses import replace

import pytest
import torch
from helpers import as_a_fork, build, on_ranks
from maintenance import simulated_ranks
from maintenance.simulated_ranks import in_clusters, judge, noise

import ds_gradfix
from ds_gradfix.audit.checks import _comparison
from ds_gradfix.compat import fp32_reduction
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

SHAPES = [(64, 64)] * 4


def simulated(work):
    """A process that has used torch's threads cannot fork ranks for later tests."""
    return on_ranks(work, ranks=1, seconds=240)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "dtype", "common"), [(1024, "bfloat16", 0), (1024, "bfloat16", 0.03), (4096, "float32", 0.5)]
)
def test_one_lost_or_doubled_part_is_named_among_thousands(ranks, dtype, common):
    def work():
        parts = noise(ranks, common, seed=0)
        return [judge(parts, getattr(torch, dtype), weights) for weights in ({}, {ranks - 1: 0}, {5: 2})]

    healthy, lost, doubled = simulated(work)
    assert healthy.error < 0.05 and healthy[1:] == (False, False, None)
    assert (lost.named, doubled.named) == ((ranks - 1, 0), (5, 2))


def test_rounding_is_never_blamed_on_a_part():
    def work():
        base = noise(1024, 0.01, seed=1, width=256)
        alike = [in_clusters(base, *each) for each in ((2, 1), (4, 1), (16, 0.5), (512, 0.05))]
        uneven = base.of(torch.arange(1024), 2.0 ** (torch.arange(1024) % 16 - 12))
        return [judge(each, torch.bfloat16) for each in (*alike, uneven, noise(1024, 0.5, seed=2, width=256))]

    *others, worst = verdicts = simulated(work)
    assert not any(each.is_off or each.named for each in verdicts)
    assert worst.is_rounded and not any(each.is_rounded for each in others)


@pytest.mark.slow
def test_the_gradients_of_a_language_model():
    def work():
        parts = simulated_ranks.of_language_model(1024)
        few = parts.of(torch.arange(256), torch.ones(256))
        runs = (few, torch.bfloat16), (parts, torch.float32), (parts, torch.bfloat16)
        return [(judge(*run), judge(*run, {200: 0}).named) for run in runs]

    (few, lost_of_few), (wide, lost_in_fp32), (narrow, _) = simulated(work)
    assert few[1:] == wide[1:] == (False, False, None) and lost_of_few == lost_in_fp32 == (200, 0)
    assert narrow[1:] == (False, True, None)


def random_step(engine, step):
    generator = torch.Generator().manual_seed(10 * step + probe.rank())
    count = engine.gradient_accumulation_steps()
    probe.train(engine, *torch.randn(count, len(SHAPES), *SHAPES[0], generator=generator))


def spoil_reduction(engine, spoil):
    """spoil(bucket, number) gets each micro-batch's gradients on their way into ZeRO-2's reduction."""

    def average(original, tensor, *args, **kwargs):
        spoil(tensor, engine.micro_steps % engine.gradient_accumulation_steps() + 1)
        return original(tensor, *args, **kwargs)

    engine.optimizer.average_tensor = as_a_fork(functools.partial(average, engine.optimizer.average_tensor))


@pytest.mark.long
def test_one_part_of_512_is_named_on_real_ranks():
    def work():
        ds_gradfix.apply(audit_every=1)
        engine = probe.build(
            Case(2, "bf16", ranks=4, accumulation=128, zero={"reduce_bucket_size": 2**15}), probe.make_model(*SHAPES)
        )
        kept, texts = {}, []

        def spoil(bucket, number):
            step, own = engine.global_steps, bucket.clone()
            if (probe.rank(), number) == (2, 41) and step:
                bucket.copy_({1: 0 * own, 2: 2 * own, 3: kept[41]}[step])
            kept[number] = own

        spoil_reduction(engine, spoil)
        for step in range(4):
            random_step(engine, step)
            texts.append([each.text.splitlines()[1].strip() for each in ds_gradfix.last_audit(engine).findings])
        return texts

    healthy, lost, doubled, (stale,) = on_ranks(work, ranks=4, seconds=240)
    part = "Micro-batch 41 of 128 on rank 2"
    assert (healthy, lost, doubled) == ([], [f"{part} is missing."], [f"{part} counted twice."])
    assert f"{part} is missing." in stale and f"{part}, from the previous step, counted again." in stale


def test_no_message_grows_with_the_ranks_even_for_a_finding():
    def sizes_of_messages():
        from ds_gradfix.compat import parallel

        ds_gradfix.apply()
        engine = probe.build(
            Case(2, "bf16", ranks=torch.distributed.get_world_size(), accumulation=2), probe.make_model(*SHAPES)
        )
        spoil_reduction(engine, lambda bucket, number: bucket.mul_(probe.rank() != 1))
        sizes, all_reduce, gather = [], parallel._all_reduce, parallel._gather
        parallel._all_reduce = lambda values, *more: sizes.append(values.numel()) or all_reduce(values, *more)
        parallel._gather = lambda item, groups: sizes.extend(each.size() for each in groups) or gather(item, groups)
        random_step(engine, 0)
        assert "Rank 1's part is missing." in ds_gradfix.last_audit(engine).findings[0].text
        return sizes

    assert on_ranks(sizes_of_messages, ranks=2) == on_ranks(sizes_of_messages, ranks=4)


HALF = Case(precision="bf16", ranks=4)
REDUCTIONS = [
    replace(HALF, precision="fp16"),
    replace(HALF, stage=1, accumulation_dtype="fp32"),
    replace(HALF, stage=2),
    replace(HALF, stage=2, zero={"use_multi_rank_bucket_allreduce": False}),
    replace(HALF, stage=3, zero={"reduce_bucket_size": 2**15}),
    replace(HALF, stage=3, zero={"contiguous_gradients": False}),
]


def sums_of_two_steps(case, plugin=AUDITED):
    """Returns the error of each audit, the warnings, and whether the second sum was rounded only once."""
    switch_plugin(plugin)
    _comparison.MOST_ROUNDING = 1e-4  # Four ranks cannot lose a tenth.
    fp32_reduction._CHUNK = 1000
    engine = probe.build(case, model := probe.make_model(*SHAPES))
    dtype, errors = next(model.parameters()).dtype, []
    # The parts have few enough bits for their sum to be exact in fp32.
    parts = torch.randint(-127, 128, (4, len(SHAPES), *SHAPES[0]), generator=torch.Generator().manual_seed(0))
    parts = parts * 2.0 ** -torch.tensor([7, 9, 11, 13]).view(4, 1, 1, 1)
    with captured_messages() as warnings:
        for _ in range(2):
            probe.train(engine, parts[probe.rank()])
            errors.append(ds_gradfix.last_audit(engine).error)
    least = (parts.mean(0).to(dtype) - parts.mean(0)).norm() / parts.mean(0).norm()
    return [bool(each < 1.05 * least) for each in errors], warnings


@pytest.mark.any_release
def test_a_reduction_that_loses_much_to_rounding_goes_on_in_fp32():
    for case, (rounded_once, warnings) in zip(
        REDUCTIONS, on_ranks(lambda: list(map(sums_of_two_steps, REDUCTIONS)), ranks=4, seconds=180)
    ):
        assert rounded_once == [False, True], case
        assert "Audit of step 1: rounding has put the gradient off by up to 0." in warnings[0]
        assert "4 ranks are added up in half precision. From the next step on, they are added up in fp32" in warnings[0]


def test_the_reduction_stays_as_it_is_if_the_user_says_so():
    case = replace(HALF, stage=2)
    runs = {
        "the config names a communication_data_type": (replace(case, communication_dtype="bf16"), AUDITED),
        "fp32-reduction is disabled": (case, {"disable": "fp32-reduction"}),
        "observe is on": (case, {"observe": True}),
    }
    results = on_ranks(lambda: [sums_of_two_steps(*run) for run in runs.values()], ranks=4, seconds=120)
    for reason, (rounded_once, warnings) in zip(runs, results):
        assert rounded_once == [False, False] and any(
            f"The plugin leaves that, since {reason}." in it for it in warnings
        )


def test_sums_in_fp32_are_held_to_the_tolerance_of_fp32():
    def work():
        ds_gradfix.apply()
        found = []
        for dtype in (None, "fp32"):
            trainee = build(Case(3, "bf16", accumulation=32, accumulation_dtype=dtype, communication_dtype=dtype))
            step = trainee.engine.optimizer.unscale_and_clip_grads

            def unscale(group, norm, step=step, optimizer=trainee.engine.optimizer):
                step(group, norm)
                optimizer.fp32_partitioned_groups_flat[group].grad.mul_(0.965)

            trainee.engine.optimizer.unscale_and_clip_grads = as_a_fork(unscale)
            trainee.step(0)
            found.append(any("0.965 times" in each.text for each in ds_gradfix.last_audit(trainee.engine).findings))
        return found

    assert on_ranks(work, seconds=120) == [False, True]
