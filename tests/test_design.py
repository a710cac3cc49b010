"""Checks the design's rules that neither mypy nor import-linter can check."""

import ast
import operator
import sys
from importlib import import_module

import pytest
from helpers import on_ranks, run_command
from maintenance.chains import PAGE, render_chains
from sources import modules_in, modules_outside, nodes_of

from ds_gradfix import plan
from ds_gradfix.compat.hooks import points
from ds_gradfix.compat.hooks.call import Call, Named, positional_names
from ds_gradfix.patches import PATCH_NAMES, PATCHES, WITH_PAGES
from ds_gradfix.run_info import Role
from ds_gradfix.verify.replay import trial
from ds_gradfix.verify.scenarios import SCENARIOS


def must_wrap(one, other):
    return bool(set(one.wraps) & set(other.provides))


def test_the_order_of_the_patches_satisfies_what_each_wraps():
    wrong = [(b.name, a.name) for index, a in enumerate(PATCHES) for b in PATCHES[index + 1 :] if must_wrap(b, a)]
    assert wrong == []


def test_every_role_is_provided_by_some_patch():
    assert {role for patch in PATCHES for role in patch.provides} == set(Role)


def most_reversed_order():
    order, left = [], list(reversed(PATCHES))
    while left:
        order.append(next(each for each in left if not any(must_wrap(other, each) for other in left)))
        left.remove(order[-1])
    return tuple(order)


@pytest.mark.slow
def test_no_other_order_matters(release):
    def work(case):
        plan.PATCHES = most_reversed_order()
        return trial._train(case, {}, True, False)

    eventful = (each for each in SCENARIOS if each.runner is None and each.can_run(release))
    scenarios = [each for each in eventful if each.case.fault or each.case.unused or each.case.experts]
    assert most_reversed_order()[0] is PATCHES[-1] and len(scenarios) > 20
    assert {
        each.id: found for each in scenarios if (found := on_ranks(work, each.case, ranks=each.case.ranks).problems)
    } == {}


def uses_of(attributes, modules):
    return {(module, node.attr) for module, node in nodes_of(modules, ast.Attribute) if node.attr in attributes}


def test_a_rule_cannot_pass_on_a_folder_that_has_moved():
    assert {"compat/hooks/points", "utils/lazy", "plan"} <= modules_outside("verify").keys()
    for read in (modules_in, modules_outside):
        with pytest.raises(AssertionError, match="has moved"):
            read("diagnose")


def test_no_patch_names_another():
    names = {name.replace("-", "_"): name for name in WITH_PAGES}
    nodes = nodes_of(modules_in("patches"))
    docstrings = {node.value for _, node in nodes if isinstance(node, ast.Expr)}
    for path, node in nodes:
        module = path.removeprefix("patches/")
        if module == "__init__" or module.startswith("table/") or node in docstrings:  # Those have no hooks.
            continue
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            assert {name for name in PATCH_NAMES if name in node.value} <= {names.get(module)}, module
        elif isinstance(node, ast.ImportFrom) and node.level == 1:
            assert not {node.module, *(each.name for each in node.names)} & set(names), module


def test_no_patch_reads_the_release_or_what_is_disabled():
    reads = uses_of({"release", "disable", "enable", "__version__"}, modules_in("patches"))
    assert reads == {("patches/patch", "release")}  # There, the declared ranges are compared with it.


def test_deepspeeds_objects_stay_in_compat():
    """Without `raw` and `wrapper`, only the adapter's and the engine's own typed names are within reach."""
    handles = {"raw", "wrapper"}
    assert {name for _, name in uses_of(handles, modules_in("compat"))} == handles
    assert uses_of(handles, modules_outside("compat", "runtime", "verify")) == set()
    nodes = nodes_of(modules_outside("compat", "verify"), ast.Attribute)
    assert [(module, node.attr) for module, node in nodes if node.attr.startswith(("ds_", "grad_accum"))] == []


def test_only_adapters_move_a_step_on():
    moves = {"begin", "take_norm", "take_verdict", "advance", "decide", "reach_verdict", "leave_if_skipped"}
    assert moves <= {node.name for _, node in nodes_of(modules_in("step", "compat"), ast.FunctionDef)}
    of_the_audit = {("callbacks/auditor", "begin")}  # This is AuditedStep.begin, and not that of a Step.
    assert uses_of(moves, modules_outside("step", "compat", "verify")) <= of_the_audit


def test_hook_points_without_a_target_are_distinct():
    assert (
        len({*points.HOOK_POINTS.values(), points.HookPoint(Call), points.HookPoint(Call)})
        == len(points.HOOK_POINTS) + 2
    )


@pytest.mark.any_release
def test_each_argument_that_we_read_by_name_exists_in_deepspeed():
    def work():
        missing = []
        for name, point in points.HOOK_POINTS.items():
            functions = [
                operator.attrgetter(each.path)(import_module(each.module)) for each in point.targets if each.exists()
            ]
            known = {argument for function in functions for argument in positional_names(function)}
            wanted = (each for each in vars(point.call).values() if isinstance(each, Named) and not each.optional)
            missing += [(name, each.name) for each in wanted if functions and each.name not in known]
            placed = [each for each in vars(point.call).values() if getattr(each, "position", None) is not None]
            for names in map(positional_names, functions):
                names = [each for each in names if each != "self"]
                missing += [
                    (name, each) for each in placed if each.name in names and names.index(each.name) != each.position
                ]
        return missing

    assert on_ranks(work, ranks=1) == []


MISTAKES = """
from torch import Tensor

from ds_gradfix.callbacks.base import Callback
from ds_gradfix.compat import parallel
from ds_gradfix.compat.hooks import points
from ds_gradfix.compat.hooks.calls import ReduceSlices
from ds_gradfix.patches import bf16_clearing, bf16_norm_ranks, moe_gate
from ds_gradfix.patches.table import TOPICS
from ds_gradfix.run_info import Run
from ds_gradfix.step import Gradient
from ds_gradfix.utils.lazy import dist, torch

points.ROUTE.on(moe_gate.widen_a_copy)
points.ROUTE.on(bf16_norm_ranks.count_every_gradient)  # wrong: for one family
points.ROUTE.on(bf16_clearing.clear_after_adding)  # wrong: for another call


def look(reduce: ReduceSlices, run: Run) -> None:
    print(reduce.divides, run.precision != "fp32")
    print(reduce.devides)  # wrong
    reduce.devides = False  # wrong
    print(run.precision != "float32")  # wrong


def count(tensor: Tensor, gradient: Gradient, callback: Callback) -> None:
    print(tensor.numel(), gradient.values.numel(), gradient.param.numel())
    print(tensor.nmuel())  # wrong
    print(gradient.values.nmuel())  # wrong
    print(torch.zeros(2).nmuel())  # wrong
    dist.all_reduce(tensor, group=parallel.data_parallel_group(callback.adapter.engine))
    dist.all_reduce(tensor.tolist())  # wrong
    dist.all_reduce(tensor, group=0)  # wrong
    callback.run_local(count, tensor, gradient, callback)
    callback.run_local(count, tensor, gradient)  # wrong
    callback.exchange(parallel.reduce_over_replicas, tensor, "MAX")
    callback.exchange(parallel.reduce_over_replicas, tensor)  # wrong
    callback.exchange(parallel.reduce_over_replicas, tensor, "MXA")  # wrong
"""


def test_mypy_refuses_a_misplaced_hook_and_a_misspelt_name(tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    done = run_command(sys.executable, "-m", "mypy", tmp_path / "mistakes.py", seconds=300)
    refused = {int(line.split(":")[1]) for line in done.stdout.splitlines() if ": error:" in line}
    assert refused == {number for number, line in enumerate(MISTAKES.splitlines(), 1) if "# wrong" in line}, done.stdout


def test_the_page_of_hook_chains_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == render_chains(), "run scripts/hook_chains.py"


def test_no_index_holds_an_assignment():
    """Python 3.9 needs parentheses there, and neither ruff nor mypy says so."""
    indices = nodes_of(modules_outside(), ast.Subscript)
    assert [name for name, node in indices if isinstance(node.slice, ast.NamedExpr)] == []
