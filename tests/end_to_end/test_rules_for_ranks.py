"""Rules 1 and 2: a collective stands only where all ranks must be anyway, and those ranks have planned alike."""

import ast
import math
import os
from dataclasses import replace

import pytest
from helpers import build, on_ranks, train
from rules import add_callback, bits, counting_collectives, evaluate, everything_on
from sources import modules_in, modules_outside, nodes_of

import ds_gradfix
from ds_gradfix.compat import parallel
from ds_gradfix.compat.hooks import points
from ds_gradfix.patches import PATCH_NAMES
from ds_gradfix.runtime.state import state_of
from ds_gradfix.utils import rendezvous
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


def communicate_everywhere(callback, name, call):
    """Asks for a collective at every hook point, as a careless callback might."""
    callback.run_collective(lambda: callback.exchange(parallel.on_any_rank, False))
    result = call.proceed()
    callback.run_collective(lambda: callback.exchange(parallel.on_any_rank, False))
    return result


def turn_on(patched):
    rendezvous.PATIENCE_SECONDS = 0.2
    if patched:
        add_callback(communicate_everywhere)
        ds_gradfix.apply(**everything_on())


def act_alone(case, patched):
    """Rank 0 does what stock lets it do alone. Then the ranks train on together."""
    turn_on(patched)
    with captured_messages() as warnings:
        trainee, folder = train(case), str(scratch_folder())
        engine = trainee.engine
        engine.save_checkpoint(folder, "last")
        with counting_collectives() as counts:
            if engine.global_rank == 0:
                evaluate(trainee), engine.zero_grad(), engine.get_global_grad_norm()
                engine.load_checkpoint(f"{folder}/nothing")
                engine.load_checkpoint(folder, "last", load_optimizer_states=False)
                engine.load_checkpoint(folder, "last")
        trainee.step(3), trainee.step(4)
    return counts, warnings


@pytest.mark.long
@pytest.mark.parametrize("name", ["plain", "unfused", "zero1", "zero2"])
def test_one_rank_evaluates_and_loads_alone(name):
    (counts, warnings), _ = run_ranks(act_alone, replace(FAMILIES[name], clip=CLIP), True)
    assert (counts, warnings) == ({}, [])


def step_apart(case, way, patched):
    """The replicas take different numbers of steps of their own, of which one is bad. Then they train together."""
    turn_on(patched)
    with captured_messages() as warnings:
        trainee = train(replace(case, steps=1))
        engine = trainee.engine
        with counting_collectives() as counts:
            for step in range(5 * engine.global_rank):
                trainee.case = replace(case, fault=InjectedFault(math.nan, step=3) if patched else None)
                engine.enable_backward_allreduce = way != "switch"
                if way == "switch":
                    trainee.step(step)
                    continue
                with engine.no_sync():
                    engine.backward(engine(*trainee.batch(step, 0)))
                engine.step()
        engine.enable_backward_allreduce = True
        for step in range(4, 8):
            trainee.step(step)
    finite = all(param.isfinite().all() for param in trainee.model.parameters())
    return counts, warnings, finite


@pytest.mark.parametrize("way", ["switch", "no_sync"])
def test_replicas_that_are_not_reduced_take_steps_of_their_own(way, release):
    if way == "no_sync" and not within(release, ">=0.16"):
        pytest.skip("there is no no_sync yet")
    first, (counts, warnings, finite) = run_ranks(step_apart, Case(), way, True)
    assert first == ({}, [], True) and counts == {} and finite
    headlines = [text.partition("\n")[0] for text in warnings]
    assert headlines == (["Step 5 was skipped on rank 1."] if way == "switch" else [])


def load_in_ways(way):
    turn_on(True)
    rendezvous.PATIENCE_SECONDS = 20 if way == "together" else 0.2
    with captured_messages() as warnings:
        trainee, folder = train(Case(stage=2, steps=2)), str(scratch_folder())
        engine, rank = trainee.engine, trainee.engine.global_rank
        engine.save_checkpoint(folder, "0"), trainee.step(2), engine.save_checkpoint(folder, "1")
        if way == "in turns":
            for turn in range(2):
                if turn == rank:
                    engine.load_checkpoint(folder, "1")
                torch.distributed.barrier()
        elif way == "one fails" and rank:
            with pytest.raises(ZeroDivisionError):
                engine.load_checkpoint(folder, "1", custom_load_fn=lambda **models: 1 / 0)
        else:
            engine.load_checkpoint(folder, str(rank) if way == "own tags" else "1")
        record = ds_gradfix.last_audit(engine)
        torch.distributed.barrier()  # Otherwise one rank's next load could pair up with the other's first.
        engine.load_checkpoint(folder, "1")
        trainee.step(3)
    return "resume" in record.passed, warnings


@pytest.mark.parametrize("way", ["together", "in turns", "one fails", "own tags"])
def test_a_load_is_audited_only_if_all_ranks_make_it(way):
    assert run_ranks(load_in_ways, way) == [(way == "together", [])] * 2


def test_a_round_in_which_an_earlier_job_died_is_not_taken_for_this_ones():
    def work():
        if os.environ["RANK"] == "1":
            rendezvous._Round("it")._count(rendezvous._digest("it"))
        torch.distributed.barrier()
        rendezvous.PATIENCE_SECONDS = 0.1
        ds_gradfix.apply()
        build(Case())
        if os.environ["RANK"] == "0":
            with rendezvous.join_round(2, "it") as all_have:
                return all_have("it")

    assert on_ranks(work) is False


def test_a_rank_that_runs_out_of_memory_for_its_table_is_not_waited_for():
    def work():
        def fail(table):
            raise MemoryError("planted")

        if os.environ["RANK"] == "1":
            parallel._to_send = fail
        ds_gradfix.apply()
        with captured_messages() as warnings:
            return bits(train(Case(stage=2))), warnings

    (weights, quiet), (_, (said,)) = run_ranks(work)
    assert weights == on_ranks(lambda: bits(train(Case(stage=2)))) and quiet == [] and "MemoryError" in said


COLLECTIVES = {"all_reduce", "all_gather", "all_gather_object", "broadcast", "broadcast_object_list", "barrier"}
COLLECTIVES |= {"all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "gather_object", "send", "recv"}


def called_in(node):
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(each, "attr", getattr(each, "id", None)) for each in calls}


def test_callbacks_communicate_only_through_exchange():
    """Only there are all ranks known to be in the same call."""
    communicating, functions = set(COLLECTIVES), nodes_of(modules_in("compat/parallel"), ast.FunctionDef)
    for _ in functions:
        communicating |= {each.name for _, each in functions if called_in(each) & communicating}
    assert {"global_norm", "on_any_rank", "from_first_rank"} < communicating
    observing = nodes_of(modules_outside("compat", "patches", "runtime", "verify"), ast.FunctionDef)
    direct = {(module, each.name) for module, each in observing if called_in(each) & communicating}
    # The journal of a run without DeepSpeed has no engine. DDP has just reduced wherever it communicates.
    assert {module for module, _ in direct} <= {"callbacks/plain_inputs"}, direct


def unlike_stages():
    """Only the first stage has an MoE layer and a frozen one."""
    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    from ds_gradfix.verify.replay.trainee import make_optimizer

    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.frozen = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).requires_grad_(False)
            self.moe = MoE(4, torch.nn.Linear(4, 4), num_experts=2, min_capacity=1, use_rts=False)

        def forward(self, inputs):
            return self.moe(self.frozen(self.dense(inputs)))[0]

    ds_gradfix.apply(**everything_on())
    case = Case(clip=CLIP, pipeline=2)
    model = deepspeed.PipelineModule(
        [First(), torch.nn.Linear(4, 4)],
        num_stages=2,
        loss_fn=lambda got, wanted: (got - wanted).float().square().mean(),
        partition_method="uniform",
    )
    groups = [each for each in split({"params": list(model.parameters()), "name": "all"}) if each["params"]]
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=make_optimizer(case, groups), config=case.deepspeed_config()
    )
    rows = torch.randn(4, 4)
    for _ in range(2):
        engine.train_batch(iter([(rows, rows)]))
    state = state_of(engine)
    chains = {name: state.chains.get(point, ()) for name, point in points.HOOK_POINTS.items()}
    owners = {name: [each.owner for _, each in chain if each.owner in PATCH_NAMES] for name, chain in chains.items()}
    return state.run, [(each.patch.name, each.state) for each in state.decisions], owners


def test_pipeline_stages_with_other_layers_plan_alike(release):
    if within(release, "<0.15"):
        pytest.skip("stock hangs in initialize(), as only one stage makes the experts' groups")
    first, second = run_ranks(unlike_stages)
    assert first == second and first[0].moe
