"""The checker itself, on small programs whose verdict is known."""

import inspect
import math
from typing import NamedTuple

import pytest

from ds_gradfix.utils.lazy import accelerator, torch
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks
from ds_gradfix.verify.streams.hazards import CONFLICT, REUSE

SIDE, DEFAULT = ("side 1",), ("default",)
PROGRAMS = {}


class Observed(NamedTuple):
    hazards: list
    values: list
    overlap: list
    held: int
    host_syncs: int


class Expected(NamedTuple):
    kinds: set
    in_order: list
    damage: dict  # The result when these streams run late. Any other schedule must give `in_order`.


def program(in_order, *kinds, damage=None):
    def register(function):
        PROGRAMS[function] = Expected(set(kinds), in_order, damage or {})
        return function

    return register


def on(stream):
    return accelerator().stream(stream)


def filled(value, main, side):
    tensor = torch.full((2,), float(value))
    side.wait_stream(main)
    return tensor


@program([2, 2], CONFLICT, damage={DEFAULT: [0, 0]})
def read_without_waiting(main, side):
    x = torch.ones(2)
    with on(side):
        return x * 2, x


@program([2, 2])
def read_after_waiting(main, side):
    x = filled(1, main, side)
    with on(side):
        return x * 2, x


@program([2, 2], CONFLICT, damage={SIDE: [10, 10]})
def overwrite_while_read(main, side):
    x = filled(1, main, side)
    with on(side):
        y = x * 2  # first
    x.fill_(5)  # second
    return y, x


@program([2, 2])
def overwrite_after_event(main, side):
    x, read = filled(1, main, side), accelerator().Event()
    with on(side):
        y = x * 2
        read.record()
    main.wait_event(read)
    x.fill_(5)
    return y, x


@program([2, 2], CONFLICT, damage={SIDE: [10, 10]})
def event_recorded_too_early(main, side):
    x, read = filled(1, main, side), accelerator().Event()
    with on(side):
        read.record()
        y = x * 2
    main.wait_event(read)
    x.fill_(5)
    return y, x


@program([2, 2])
def overwrite_after_host_read(main, side):
    x = filled(1, main, side)
    with on(side):
        y = x * 2
        assert y.sum().item() == 4
    x.fill_(5)
    return y, x


@program([2, 2])
def ordered_through_a_third_stream(main, side):
    x, third = filled(1, main, side), accelerator().Stream()
    with on(side):
        y = x * 2
    third.wait_stream(side)
    main.wait_stream(third)
    x.fill_(5)
    return y, x


@program([3, 4])
def separate_halves(main, side):
    x = filled(1, main, side)
    with on(side):
        x[:1].add_(2)
    x[1:].add_(3)
    return (x,)


@program([2, 2])
def both_only_read(main, side):
    x = filled(1, main, side)
    with on(side):
        y = x * 2
    return y, x * 3, x


@program([2, 2], REUSE, damage={SIDE: [math.nan] * 2})
def release_while_read(main, side):
    x = filled(1, main, side)
    with on(side):
        y = x * 2  # first
    del x  # second
    return y, torch.zeros(2)


@program([2, 2], REUSE, damage={SIDE: [math.nan] * 2})
def release_by_assigning_data(main, side):
    x, other = filled(1, main, side), filled(7, main, side)
    with on(side):
        y = x * 2
    x.data = other
    return y, torch.zeros(2)


@program([2, 2])
def release_after_record_stream(main, side):
    x = filled(1, main, side)
    with on(side):
        y = x * 2
    x.record_stream(side)
    del x
    return y, torch.zeros(2)


@program([2, 2])
def wait_between_release_and_reuse(main, side):
    x = filled(1, main, side)
    with on(side):
        y = x * 2
    del x
    main.wait_stream(side)
    return y, torch.zeros(2)


@program([2, 2])
def a_view_keeps_the_block(main, side):
    x = filled(1, main, side)
    with on(side):
        y = x * 2
    x = x[:1]
    return y, torch.zeros(2), x


@program([2, 2], CONFLICT, damage={SIDE: [1, 1]})
def read_before_the_collective_is_done(main, side):
    x = filled(1, main, side)
    work = torch.distributed.all_reduce(x, async_op=True)
    y = x.clone()
    work.wait()
    return y, x


@program([2, 2])
def collective_on_the_side_stream(main, side):
    x = filled(1, main, side)
    with on(side):
        torch.distributed.all_reduce(x)
    main.wait_stream(side)
    return x.clone(), x


def pipeline(serial):
    """Two products and two collectives, all of the same cost. Only the first collective can hide."""

    def run(main, side):
        results = []
        for _ in range(2):
            results.append(torch.ones(2, 8) @ torch.ones(8, 2))
            side.wait_stream(main)
            with on(side):
                torch.distributed.all_reduce(results[-1])
            serial(main, side)
        return results

    return run


def judge(function, late=()):
    from ds_gradfix.verify.streams.accelerator import modelled, watched

    overlap = []
    with modelled(late) as device, watched(device), device.measure_overlap(overlap):
        kept = function(accelerator().current_stream(), accelerator().Stream())
    memory = device.memory
    values = kept[0].flatten().tolist()
    return Observed(list(memory.hazards), values, overlap, memory.peak_held, len(device.clocks.host_syncs))


@pytest.fixture(scope="module")
def verdicts():
    def judge_all():
        return {(each.__name__, late): judge(each, late) for each in PROGRAMS for late in ((), SIDE, DEFAULT)}

    return run_ranks(judge_all)[0]


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_verdict_and_damage(verdicts, function):
    expected = PROGRAMS[function]
    assert {hazard.kind for hazard in verdicts[function.__name__, ()].hazards} == expected.kinds
    for late in ((), SIDE, DEFAULT):
        wanted = expected.damage.get(late, expected.in_order)
        assert verdicts[function.__name__, late].values == pytest.approx(wanted, nan_ok=True), late


@pytest.mark.parametrize("function", [overwrite_while_read, release_while_read])
def test_a_hazard_names_both_source_lines(verdicts, function):
    source, start = inspect.getsourcelines(function)
    marked = [start + index for index, line in enumerate(source) if line.endswith(("# first\n", "# second\n"))]
    (hazard,) = verdicts[function.__name__, ()].hazards
    assert [hazard.first.line, hazard.second.line] == marked
    assert all(f"test_stream_checker.py:{line}" in str(hazard) for line in marked)


def test_held_memory_and_host_syncs_are_counted(verdicts):
    assert verdicts["release_after_record_stream", ()].held == 8
    assert verdicts["release_while_read", ()].held == 0
    assert verdicts["overwrite_after_host_read", ()].host_syncs == 1
    assert verdicts["overwrite_after_event", ()].host_syncs == 0


@pytest.mark.parametrize(
    ("serial", "overlap"),
    [
        (lambda main, side: None, 0.5),
        (lambda main, side: main.wait_stream(side), 0),
        (lambda main, side: accelerator().synchronize(), 0),
    ],
    ids=["free", "stream-wait", "host-sync"],
)
def test_overlap(serial, overlap):
    assert run_ranks(judge, pipeline(serial))[0].overlap == [overlap]


def test_an_unmodelled_collective_is_refused():
    def send(main, side):
        torch.distributed.isend(torch.ones(1), 1 - torch.distributed.get_rank())

    with pytest.raises(RanksFailed, match=r"no model of c10d\.send"):
        run_ranks(judge, send)


def test_the_model_leaves_nothing_behind():
    def before_and_after():
        def state():
            patched = torch.Tensor.record_stream, torch.Tensor.tolist, torch.distributed.ProcessGroup.allreduce
            return repr(patched), accelerator().is_synchronized_device(), accelerator().current_stream()

        before = state()
        judge(read_after_waiting)
        x = torch.ones(1)
        torch.distributed.all_reduce(x)
        return before == state(), x.item()

    assert run_ranks(before_and_after) == [(True, 2.0)] * 2
