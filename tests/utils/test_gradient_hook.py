"""Removing the plugin's hook from a parameter leaves the script's own hooks working."""

import pytest
from helpers import on_ranks

from ds_gradfix.utils.gradient_hook import GradientHook
from ds_gradfix.utils.lazy import torch


@pytest.mark.parametrize("moment", ["before", "meanwhile", "afterwards"])
def test_a_scripts_hook_still_runs(moment):
    def work():
        param, seen = torch.nn.Parameter(torch.ones(1)), []

        def add_scripts_hook(now):
            if now == moment:
                param.register_hook(lambda gradient: 2 * gradient)

        add_scripts_hook("before")
        ours = GradientHook(param, seen.append)
        add_scripts_hook("meanwhile")
        ours.remove()
        add_scripts_hook("afterwards")
        param.sum().backward()
        return param.grad.item(), len(seen)

    assert on_ranks(work, ranks=1) == (2, 0)


def test_a_hook_may_take_itself_off_while_autograd_runs_it():
    def work():
        param = torch.nn.Parameter(torch.ones(1))
        ours = GradientHook(param, lambda gradient: ours.remove())
        param.sum().backward()
        return param._backward_hooks, param.grad.item()

    assert on_ranks(work, ranks=1) == ({}, 1)
