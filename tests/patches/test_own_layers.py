"""DeepSpeed's tiled layers, its router and its sequence exchange compute what plain PyTorch does."""

import itertools
from dataclasses import replace

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


def needs(releases):
    return pytest.mark.skipif(not within(installed_release(), releases), reason="this release lacks the layer")


def tile_loss(model, hidden, labels, mask=None):
    model.rows.append(len(hidden))
    losses = torch.nn.functional.cross_entropy(model.head(model.drop(hidden)).float(), labels, reduction="none")
    return (losses if mask is None else losses * mask).sum()


def language_model(tiles=3, tied=False, frozen=False, listed=True, dropout=0.0, reduction="sum", of_tile=tile_loss):
    """Each batch has 10 tokens. With tiles=0, the loss is an ordinary one."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.embed, self.body = torch.nn.Embedding(7, 6), torch.nn.Linear(6, 6)
            self.head, self.drop, self.rows = torch.nn.Linear(6, 7, bias=False), torch.nn.Dropout(dropout), []
            self.head.requires_grad_(not frozen)
            if tied:
                self.head.weight = self.embed.weight

        def forward(self, tokens):
            hidden, labels, mask = self.body(self.embed(tokens)), tokens.roll(1, 1), tokens != 3
            if not tiles:
                return of_tile(self, hidden.flatten(0, 1), labels.flatten(), mask.flatten())
            params = [self.head.weight] if listed else []
            return TiledFusedLogitsLoss.apply(of_tile, self, hidden, labels, mask, tiles, params, reduction)

    return Model().bfloat16().float()  # Every precision starts from the same weights.


def tokens_of(batch, rank):
    return torch.randint(7, (2, 5), generator=torch.Generator().manual_seed(10 * batch + rank))


def weights_of(model):
    from deepspeed.runtime.zero import GatheredParameters
    from deepspeed.utils import safe_get_full_fp32_param

    def exact(param):
        if param.requires_grad and (master := safe_get_full_fp32_param(param)) is not None:
            return master
        with GatheredParameters([param]):
            return param.detach().float().clone()

    return torch.cat([exact(param).detach().flatten() for param in model.parameters()])


def trained(case, factor, bare=False, **options):
    engine = probe.build(case, model := language_model(**options))
    for batch in range(2 * case.accumulation):
        loss = engine(tokens_of(batch, probe.rank()))
        (torch.Tensor.backward if bare else engine.backward)(loss if factor == 1 else loss * factor)
        engine.step()
    model.weights = weights_of(model)  # They can be read only while the engine lives.
    return model


def error_of_tiled_loss(case, bare=False, **options):
    model, plain = trained(case, 1 / 13, bare, **options), language_model(**{**options, "tiles": 0})
    start, optimizer = weights_of(plain), torch.optim.SGD(plain.parameters(), 1)
    for batches in torch.arange(2 * case.accumulation).view(2, -1).tolist():
        losses = [plain(tokens_of(batch, rank)) for batch in batches for rank in range(case.ranks)]
        (sum(losses) / len(losses) / 13).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert max(model.rows) <= 4  # No call has seen more than a tile.
    return float((model.weights - weights_of(plain)).norm() / (weights_of(plain) - start).norm())


@needs(">=0.17.4")
def test_the_tiled_loss_keeps_every_factor(release):
    runs = [
        *((Case(stage=stage, accumulation=2), {"tied": tied}) for stage in range(4) for tied in (False, True)),
        (Case(stage=2, precision="fp16"), {}),
        (Case(stage=3, precision="fp16"), {"frozen": True}),
        # 0.17.6 to 0.18.4 never choose BF16_Optimizer, and do not show the master weights of its stand-in.
        (
            Case(
                1, "bf16", accumulation=2, accumulation_dtype=None if within(release, ">=0.17.6,<=0.18.4") else "fp32"
            ),
            {},
        ),
        (Case(stage=1), {"listed": False}),
        (Case(stage=2), {"tiles": 6}),  # torch cuts 10 tokens into 5.
        *((Case(stage, accumulation=2), {"bare": True}) for stage in (2, 3) if within(release, ">=0.18.3")),
    ]

    def work():
        switch_plugin(AUDITED)
        with captured_messages() as warnings:
            errors = [(case, options, error_of_tiled_loss(case, **options)) for case, options in runs]
        return {turn: error for turn, (case, _, error) in enumerate(errors) if not error < case.tolerance}, warnings

    assert on_ranks(work, seconds=120) == ({}, [])


@needs(">=0.17.4")
def test_a_tiled_loss_that_was_right_keeps_its_bits():
    half = Case(stage=2, precision="bf16")
    runs = [
        *((replace(half, stage=stage), 1, {"dropout": 0.2, "reduction": "mean"}) for stage in (1, 2, 3)),
        (Case(autocast="bf16"), 1, {}),
        (half, 1 / 13, {"frozen": True}),
    ]

    def work(plugin):
        switch_plugin(plugin)
        models = [trained(case, factor, **options) for case, factor, options in runs]
        weights = [model.weights.tolist() for model in models]
        return weights, torch.rand(1).item(), len(models[-1].rows)  # A frozen head is not even run twice.

    assert on_ranks(work, {}) == on_ranks(work, {"disable": ["tiled-loss"]})


@needs(">=0.17.4")
def test_a_tile_function_that_cannot_be_repeated_is_an_error():
    def work():
        switch_plugin({})
        with pytest.raises(ds_gradfix.GradfixError, match=r"another loss.*disable=tiled-loss"):
            trained(Case(), 1, of_tile=lambda model, *tile: tile_loss(model, *tile) * len(model.rows))

    on_ranks(work)


@needs(">=0.17.0")
def test_tiled_layers_give_each_token_its_gradient():
    def work():
        from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP, sequence_tiled_compute

        switch_plugin({})
        layer, x, scale = torch.nn.Linear(3, 3), torch.randn(3, 5, 3, requires_grad=True), torch.randn(3, 5, 3)
        params = list(layer.parameters())

        def generic(function, dimension, reduction):
            return sequence_tiled_compute(function, 5, 2, {"x": x * 1}, {}, "x", params, dimension, reduction)

        def gradients(output):
            x.grad = layer.weight.grad = None
            (output * scale).sum().backward()
            return x.grad, layer.weight.grad

        for tiled, plain in (
            (TiledMLP.apply(lambda layer, x: layer(x).tanh(), layer, x * 1, 2, params), layer(x).tanh()),
            (generic(lambda x: layer(x).tanh(), 1, None), layer(x).tanh()),
            (generic(lambda x: layer(x).square().sum(), 0, "sum"), layer(x).square().sum()),
        ):
            torch.testing.assert_close(gradients(tiled), gradients(plain))

    on_ranks(work, ranks=1)


@needs(">=0.15.0")
def test_a_full_expert_keeps_its_likeliest_tokens_and_a_right_router_its_bits():
    def work():
        from deepspeed.moe import sharded_moe

        torch.manual_seed(0)
        logits = torch.randn(32, 8)
        roomy = (logits.abs() + 1, 3, 2.5, 0)
        stock = sharded_moe.topkgating(*roomy)
        switch_plugin({})
        assert all(map(torch.equal, stock, sharded_moe.topkgating(*roomy)))
        probabilities = logits.softmax(1)
        wanted = probabilities * (probabilities >= probabilities.topk(3, 1).values[:, -1:])
        kept = (wanted > 0) & (wanted >= wanted.topk(12, 0).values[-1])
        assert kept.sum() < 3 * 32 and sharded_moe.topkgating(logits - 5, 3, 1.0, 0)[2].any(2).equal(kept)

    on_ranks(work, ranks=1)


@needs("<0.14.5")
def test_the_sequence_exchange_is_right_in_every_layout():
    def work():
        from deepspeed.sequence.layer import _SeqAllToAll

        switch_plugin({})
        for shape, (split, joined) in itertools.product([(4, 6, 8), (4, 6, 8, 3)], itertools.permutations(range(3), 2)):
            whole = torch.arange(float(torch.Size(shape).numel())).view(shape)
            own = whole.chunk(2, joined)[probe.rank()].clone().requires_grad_()
            output = _SeqAllToAll.apply(torch.distributed.group.WORLD, own, split, joined)
            output.backward(output.detach())
            assert output.equal(whole.chunk(2, split)[probe.rank()]) and own.grad.equal(own)

    on_ranks(work)


@needs(">=0.17.0,<=0.19.9")
def test_deepspeeds_own_ulysses_is_right_under_zero3_and_is_not_stopped():
    def work():
        from deepspeed.runtime.sequence_parallel import parallel_state_sp
        from torch.distributed.nn.functional import all_reduce

        switch_plugin(AUDITED)
        parallel_state_sp.initialize_sequence_parallel(2)
        with captured_messages() as warnings:
            engine = probe.build(Case(stage=3), probe.make_model((4,)), mpu=parallel_state_sp)
            engine.backward(all_reduce(engine([1.0 + probe.rank()])))  # Each rank has the whole sequence's loss.
            engine.step()
        return probe.read(engine).tolist(), warnings

    assert on_ranks(work) == ([-3] * 4, [])


@needs(">=0.17.0")
def test_a_backward_that_divides_its_gradient_in_place_is_no_finding():
    def work():
        from deepspeed.runtime.sequence_parallel.ulysses_sp import sequence_tiled_compute

        class Model(torch.nn.Linear):
            def forward(self, x):
                tiled = {"x": super().forward(x)}
                return sequence_tiled_compute(lambda x: x.square().mean(), 4, 2, tiled, {}, "x", [], 0, "mean")

        switch_plugin(AUDITED)
        with captured_messages() as warnings:
            probe.train(probe.build(Case(stage=2), Model(3, 3)), *torch.ones(3, 1, 4, 3))
        return warnings

    assert on_ranks(work) == []
