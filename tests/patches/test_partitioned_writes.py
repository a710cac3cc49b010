"""Writes to parameters that ZeRO-3 has partitioned, against plain PyTorch and against stock."""

import copy
import io
from collections import Counter

import initialisers as ways
import pytest
import torch
from helpers import on_ranks
from initialisers import (
    IDS,
    TABLE,
    differing,
    engine_for,
    is_close,
    make_net,
    plain_step,
    rank,
    step,
    weights,
    whole,
    with_zero,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ds_gradfix
from ds_gradfix.errors import GradfixError
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, scratch_folder
from ds_gradfix.versions import within


def gathered(params, modifier_rank=0):
    import deepspeed

    return deepspeed.zero.GatheredParameters(params, modifier_rank=modifier_rank)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts["collectives"] += operator.namespace == "c10d"
        if "normal_" in str(operator):
            self.counts["drawn"] += args[0].numel()
        return operator(*args, **kwargs or {})


@pytest.mark.any_release
def test_each_write_has_the_effect_that_it_has_in_plain_pytorch():
    def work():
        ds_gradfix.apply()
        wrong = {}
        for table, is_same in ((ways.EXACT, torch.equal), (ways.RANDOM, ways.is_same_sample)):
            for name, write in table.items():
                for when in (ways.in_parent, ways.afterwards):
                    wrong[name, when.__name__] = differing(when(write, True), when(write, False), is_same)
                net, before = make_net(), torch.get_rng_state()
                with Operators() as operators:
                    write(net)
                assert operators.counts["collectives"] == 0 and torch.get_rng_state().equal(before), name
                assert {(type(each), each.numel()) for each in net.table.parameters()} == {(nn.Parameter, 0)}
        with pytest.raises(RuntimeError, match=r"size mismatch for layer.bias: .*\[23\].*\[31\]"):
            net.load_state_dict({**ways.state(), "layer.bias": TABLE[0]})
        with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
            net.layer.weight.fill_(1)
        return {key: names for key, names in wrong.items() if names}

    assert on_ranks(work, ranks=3, seconds=120) == {}


def test_draws_follow_the_seed_and_are_right_if_each_rank_has_its_own():
    def drawn(seed, initialise=nn.init.normal_):
        torch.manual_seed(seed)
        with ways.zero_init():
            layers = [nn.Linear(16, 16, bias=False) for _ in range(2)]
        return torch.stack([whole(initialise(layer.weight)) for layer in layers])

    def work():
        ds_gradfix.apply()
        first = drawn(0)
        assert first.equal(drawn(0)) and not first.equal(drawn(1))
        assert len(first.unique()) == first.numel()  # No rank and no layer repeats another's numbers.
        one, other = drawn(rank(), nn.init.orthogonal_)
        assert is_close(one @ one.T, torch.eye(16)) and not one.equal(other)

    on_ranks(work)


@pytest.mark.any_release
def test_a_write_after_initialize_reaches_the_master_weights():
    def before_first_step(net):
        net.layer.weight.data = TABLE / 2
        net.layer.weight.data[3].zero_()
        net.table.weight.data.mul_(0.5)

    def after_a_step(net):
        net.table.weight.data.clamp_(-0.1, 0.1)
        with torch.no_grad():
            net.layer.weight.mul_(0.5)

    def load(net):
        net.load_state_dict({name: each / 9 for name, each in ways.state().items()})

    def work():
        ds_gradfix.apply(audit_every=1)
        wrong = []
        for zero in ({}, {"stage3_param_persistence_threshold": 40}, {"zero_hpz_partition_size": 2}):
            config = with_zero(**zero)
            engine, plain = engine_for(make_net(config=config), config), make_net(False)
            for write in (before_first_step, after_a_step, load, ways.EXACT["eye_"], ways.EXACT["fill_"]):
                write(engine.module), write(plain)
                if write is load:
                    wrong += differing(engine.module, plain, is_close)  # This look drops a persistent copy.
                step(engine), plain_step(plain)
            wrong += differing(engine.module, plain, is_close)
        return wrong

    def watched():
        with captured_messages() as warnings:
            return work(), warnings

    assert on_ranks(watched) == ([], [])


def from_the_mean(net):
    rows = net.table.weight.data
    rows[-2:] = rows[:-2].mean(dim=0, keepdim=True)


def on_rank_0(net):
    if rank() == 0:
        net.load_state_dict(ways.state())


def saved_and_put_back(net):
    saved = net.table.weight.data.clone()
    net.table.weight.data.zero_().copy_(saved)


LOST = {
    from_the_mean: "A write to table.weight is lost",
    saved_and_put_back: "A write to table.weight is lost",
    (lambda net: net.table.weight.data[30].copy_(net.table.weight.data[0])): "A write to table.weight is lost",
    (lambda net: net.layer.bias.data.div_(net.layer.bias.data.norm())): "A write to layer.bias is lost",
    on_rank_0: "not all ranks have made the same writes",
}


@pytest.mark.parametrize("write", LOST, ids=range(len(LOST)))
def test_a_write_that_cannot_be_repaired_stops_the_run(write):
    def work():
        ds_gradfix.apply()
        step(engine_for(ways.afterwards(write, True)))

    with pytest.raises(RanksFailed, match=LOST[write]):
        on_ranks(work)


def test_one_rank_alone_may_not_repeat_a_write_that_all_made_in_an_earlier_step():
    def work():
        ds_gradfix.apply()
        engine = engine_for(make_net())
        for _ in range(3):
            engine.module.load_state_dict(ways.state())
            step(engine)
        on_rank_0(engine.module)
        try:
            step(engine)
        except GradfixError as error:
            raise GradfixError(f"In the last step: {error}") from None

    with pytest.raises(RanksFailed, match=f"In the last step: .*{LOST[on_rank_0]}"):
        on_ranks(work)


@pytest.mark.any_release
def test_a_run_that_is_right_on_stock_keeps_its_bits_and_its_collectives():
    def to_no_effect(net):
        nn.init.normal_(net.layer.weight), net.table.weight.data.normal_(), from_the_mean(net)
        if rank() == 0:
            nn.init.zeros_(net.layer.bias)

    def work(plugin):
        switch_plugin(plugin)
        with Operators() as operators:
            net = make_net(write=to_no_effect)
            for param in net.parameters():
                with gathered([param]):
                    if rank() == 0:
                        param.data.uniform_()
                        net.table.weight.data.mul_(0.5)  # For all but the first, this is a placeholder.
            net.layer.bias.data.copy_(net.layer.bias.data.clone())
            net.load_state_dict(net.state_dict())
        step(engine := engine_for(net))
        engine.save_checkpoint(str(scratch_folder()))
        resumed = engine_for(make_net(write=to_no_effect))
        resumed.load_checkpoint(str(scratch_folder()))
        step(resumed)
        return [each.tolist() for each in weights(resumed).values()], torch.rand(1).item(), operators.counts

    (*stock, stock_counts), (*patched, counts) = (on_ranks(work, plugin) for plugin in (None, {}))
    assert patched == stock and counts["collectives"] == stock_counts["collectives"]
    assert counts["drawn"] - stock_counts["drawn"] == 2 * 357  # A rank draws only its own half of the two.


def test_copies_are_plain_a_step_meets_no_watch_and_unapply_leaves_nothing():
    def snapshot():
        members = {name: each for name, each in vars(nn.Parameter).items() if name != "__slotnames__"}  # pickle's
        return members, nn.init.normal_.__code__, nn.Module._load_from_state_dict

    def through_a_file(value):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def work():
        stock = snapshot()
        ds_gradfix.apply()
        with ways.zero_init(False):
            make_net(False)
        assert snapshot() == stock
        net = make_net()
        data = net.layer.weight.data
        copies = [through_a_file(data), copy.deepcopy(data), data.clone(), data[:2] + 1, *net.state_dict().values()]
        assert {(type(each), each.shape) for each in copies} == {(torch.Tensor, (0,))}
        assert type(nn.Parameter(data)) is nn.Parameter
        with gathered(list(net.parameters()), None):
            twin = through_a_file(copy.deepcopy(net))
            assert twin(IDS).equal(net(IDS)) and "ds_gradfix" not in repr([vars(each) for each in twin.modules()])
        step(engine := engine_for(net))
        engine(IDS)
        assert set(snapshot()[0]) - set(stock[0]) == {"copy_", "fill_", "zero_", "normal_", "uniform_"}
        assert "pre_sub_module_forward_function" not in vars(engine.optimizer.parameter_offload)
        assert not any(each._compiled_call_impl for each in net.modules())
        make_net()
        ds_gradfix.unapply()
        assert snapshot() == stock

    on_ranks(work)


def test_what_deepspeed_does_not_hold_passes_through_also_compiled():
    def forward(layer, inputs):
        noise = nn.init.constant_(torch.empty(31), 2.0)
        return inputs @ layer.weight.T + layer.weight.data[:, 0] + layer.bias.detach().view(-1) + noise

    def work(plugin):
        switch_plugin(plugin)
        make_net()
        results, graphs = [], []
        with Operators() as operators:
            for write in (*ways.EXACT.values(), *ways.RANDOM.values()):
                results += [each.tolist() for each in ways.afterwards(write, False).parameters()]
        compiled = torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        results.append(compiled(make_net(False).layer, TABLE).tolist())
        return results, operators.counts, [[str(node.target) for node in each.graph.nodes] for each in graphs]

    assert on_ranks(work, {}, ranks=1) == on_ranks(work, None, ranks=1)


@pytest.mark.slow
@pytest.mark.any_release
@pytest.mark.skipif(within(installed_release(), "<0.14.4"), reason="the engine has no compile() yet")
def test_a_compiled_engine_gets_the_write():
    def work():
        ds_gradfix.apply()
        engine = engine_for(ways.in_parent(ways.EXACT["eye_"], True))
        engine.compile(backend="eager")
        return engine(IDS).item(), ways.in_parent(ways.EXACT["eye_"], False)(IDS).item()

    got, want = on_ranks(work, ranks=1, seconds=240)
    assert got == pytest.approx(want)


@pytest.mark.any_release
def test_a_teacher_without_an_engine_is_told_so():
    def work():
        ds_gradfix.apply()
        student, teacher = make_net(), make_net()
        step(engine_for(student))
        with pytest.raises(GradfixError, match=r"Embedding failed \(Padding_idx must.*an engine of its own"):
            teacher(IDS)
        with gathered(list(teacher.parameters()), None), pytest.raises(RuntimeError) as own_mistake:
            teacher(IDS.float())
        assert own_mistake.type is RuntimeError
        return engine_for(teacher)(IDS).item(), make_net(False)(IDS).item()

    got, want = on_ranks(work)
    assert got == pytest.approx(want)


@pytest.mark.any_stack
def test_transformers_gives_plain_pytorchs_weights_and_keeps_stocks_bits_where_those_are_right():
    def work(plugin):
        switch_plugin(plugin)
        ways.save_llama(folder := str(scratch_folder() / "llama"))
        results = {}
        for name, build in ways.transformers_recipes(folder).items():
            if plugin is None and name in ("adapter", "from_config with padding"):  # Stock may crash in these.
                continue
            torch.manual_seed(0)
            plain = build()
            torch.manual_seed(0)
            with ways.zero3_loading():
                model = build()
            is_same = torch.equal if name == "from_pretrained" else ways.is_same_sample
            bits = [each.tolist() for each in weights(model).values()], torch.rand(1).item()
            results[name] = differing(model, plain, is_same), bits
            engine_for(model)(input_ids=IDS[None, :4])  # No write is reported as lost.
        return results

    trial.prepare_cpu()
    trial.import_libraries(FrameworkJob(lora=True))
    stock, patched = (on_ranks(work, plugin, seconds=120) for plugin in (None, {}))
    assert {name: wrong for name, (wrong, _) in patched.items() if wrong} == {}
    assert [name for name, (wrong, bits) in stock.items() if not wrong and bits != patched[name][1]] == []


def by_dimensions(net):
    for param in net.parameters():
        nn.init.xavier_uniform_(param) if param.dim() > 1 else nn.init.zeros_(param)


def by_shape(net):
    for param in net.parameters():
        param.data.fill_(0) if len(param.data.shape) == 1 else param.data.normal_()


def by_sum(net):
    net.table.weight.data[3] = net.table.weight.data[:3].sum(0) / 3


@pytest.mark.any_release
def test_a_write_that_a_placeholder_has_misled_stops_the_run_and_zeroes_no_matrix():
    def work():
        ds_gradfix.apply()
        for write, cause in ((by_dimensions, "shape"), (by_shape, "shape"), (by_sum, "read as empty")):
            before = whole((net := make_net()).table.weight)
            write(net)
            assert whole(net.table.weight).equal(before)
            with pytest.raises(GradfixError, match=f"is lost under ZeRO-3, because .*{cause}"):
                step(engine_for(net))

    on_ranks(work)
