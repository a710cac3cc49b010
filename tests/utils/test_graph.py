"""The walk of an autograd graph."""

from helpers import on_ranks

from ds_gradfix.utils.graph import walk
from ds_gradfix.utils.lazy import torch


def counts_at(leaf, visits):
    return sorted(count for node, count in visits if getattr(node, "variable", None) is leaf)


def test_a_deep_graph_with_many_paths_is_walked_once():
    def work():
        value = leaf = torch.ones(1, requires_grad=True)
        for _ in range(5000):
            value = value + value
        visits = list(walk(value.grad_fn))
        return len(visits), counts_at(leaf, visits)

    assert on_ranks(work, ranks=1) == (5001, [0])


def test_paths_through_other_numbers_of_counted_nodes_are_told_apart():
    def work():
        leaf = torch.ones(1, requires_grad=True)
        half = leaf / 2
        quarter = half / 2
        return counts_at(leaf, walk((quarter + leaf + leaf).grad_fn, counted={half.grad_fn, quarter.grad_fn}))

    assert on_ranks(work, ranks=1) == [0, 2]


def test_a_walk_leaves_out_what_an_earlier_one_has_seen():
    def work():
        first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
        early, seen = first * 2, set()
        late = early + second
        list(walk(early.grad_fn, seen=seen))
        visits = list(walk(late.grad_fn, seen=seen))
        return counts_at(first, visits), counts_at(second, visits), list(walk(None))

    assert on_ranks(work, ranks=1) == ([], [0], [])
