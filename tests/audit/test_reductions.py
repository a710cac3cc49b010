"""The audit's record of the order in which parameters were reduced."""

import random
from unittest import mock

import pytest

from ds_gradfix.audit.capture import reductions
from ds_gradfix.audit.capture.reductions import Reductions


def noted(*buckets):
    history = Reductions()
    for bucket in buckets:
        history.note(tuple(bucket))
    return history.by_key()


@pytest.mark.parametrize("most_held", [0, 7, 10**6])
def test_it_sums_each_parameters_squared_positions_however_the_buckets_fall(most_held):
    chance = random.Random(0)
    kinds = [chance.sample(range(6), chance.randint(0, 6)) for _ in range(5)]
    buckets = chance.choices(kinds, k=60)
    order = [key for bucket in buckets for key in bucket]
    positions = {key: [position for position, each in enumerate(order) if each == key] for key in order}
    with mock.patch.object(reductions, "_MOST_KEYS_HELD", most_held):
        assert noted(*buckets) == {key: (len(own), sum(each**2 for each in own)) for key, own in positions.items()}


def test_ranks_that_swap_two_parameters_in_different_steps_differ_in_just_those():
    first, second = noted([0, 2, 1, 3], [0, 1, 2, 3]), noted([0, 1, 2, 3], [0, 2, 1, 3])
    assert [key for key in range(4) if first[key] != second[key]] == [1, 2]


def test_buckets_that_never_repeat_are_not_all_kept():
    history, chance = Reductions(), random.Random(0)
    for _ in range(1000):
        history.note(tuple(chance.sample(range(100), 100)))
    assert sum(map(len, history._by_bucket)) <= reductions._MOST_KEYS_HELD + 100
