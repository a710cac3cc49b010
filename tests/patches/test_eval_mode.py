"""Under ZeRO-3, a model that is wholly or partly in evaluation mode trains as in plain PyTorch."""

import pytest
from helpers import on_ranks

from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import switch_plugin, times_acted
from ds_gradfix.verify.harness.ranks import RanksFailed
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

PREFETCHING = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 200}
CASE = Case(3, zero={**PREFETCHING, "stage3_param_persistence_threshold": 0})
ONLY_THE_MIDDLE = {"": False, "middle": True}


def make_model(reentrant):
    from torch.utils.checkpoint import checkpoint

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.tower = torch.nn.Linear(8, 8).requires_grad_(False)
            self.first, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
            self.middle = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5), torch.nn.LayerNorm(8))
            self.middle[0].requires_grad_(False)

        def forward(self, x):
            x = self.first(self.tower(x))
            x = self.middle(x) if reentrant is None else checkpoint(self.middle, x, use_reentrant=reentrant)
            return self.head(x).square().mean() / 10

    return Model()


def train(model, modes, ranks, engine=None, evaluations=3):
    """Returns the losses of the evaluations. The script's hooks must see its own flags."""
    losses, flags, run = [], [], engine or model

    def note_flags(*_):
        flags.append([each.training for each in model.modules()])

    def watch_backward(module, args, output):
        if output.requires_grad:
            output.register_hook(note_flags)

    def batch(number):
        torch.manual_seed(number)  # This also fixes the dropout.
        return torch.randn(4, 8)

    model.head.register_forward_hook(watch_backward)
    for step in range(8):
        if step in (0, 4, 5):
            model.eval()
            with torch.no_grad():
                losses += [float(run(batch(100))) for _ in range(evaluations)]
        model.train()
        for name, training in modes.items():
            model.get_submodule(name).train(training)
        wanted = [each.training for each in model.modules()]
        for rank in ranks:
            loss = run(batch(2 * step + rank)) / len(ranks)
            engine.backward(loss) if engine else loss.backward()
        assert flags and all(each == wanted for each in flags) and wanted == [each.training for each in model.modules()]
        flags.clear()
        if engine:
            engine.step()
        else:
            torch.optim.SGD(model.parameters(), lr=1).step()
            model.zero_grad()
    model.eval()
    with torch.no_grad():
        return [*losses, float(run(batch(100)))]


def on_engine(plugin, modes, reentrant=None, evaluations=3):
    switch_plugin(plugin)
    model = make_model(reentrant)
    engine = probe.build(CASE, model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1))
    losses = train(model, modes, [probe.rank()], engine, evaluations)
    return losses, plugin is not None and times_acted(engine).get("eval-mode", 0)


@pytest.mark.long
@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("modes", [{"": False}, {"middle": False}, ONLY_THE_MIDDLE], ids=str)
def test_it_trains_as_plain_pytorch_does(modes, reentrant, release):
    def work():
        return train(make_model(reentrant), modes, [0, 1]), *on_engine({}, modes, reentrant)

    plain, losses, acted = on_ranks(work)
    assert losses == pytest.approx(plain, rel=1e-4) and plain[-1] < 0.9 * plain[0]
    assert acted == within(release, "<=0.15.3")


def test_a_frozen_tower_with_one_evaluation_after_each_step():
    def run(prefetch=0):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(13, 13), torch.nn.Tanh()) for _ in range(4)))
        model[0].requires_grad_(False)
        optimizer, x = torch.optim.SGD(model[1:].parameters(), lr=0.5), torch.ones(2, 13)
        case = Case(3, zero={"stage3_prefetch_bucket_size": prefetch, "stage3_param_persistence_threshold": 0})
        engine = probe.build(case, model, optimizer) if prefetch else None
        for _ in range(7):
            model.train(), model[0].eval()
            loss = (engine or model)(x).square().mean()
            (engine.backward(loss), engine.step()) if engine else (model.zero_grad(), loss.backward(), optimizer.step())
            model.eval()
            with torch.no_grad():
                output = (engine or model)(x)
        return output.flatten().tolist()

    plain, patched = on_ranks(lambda: switch_plugin({}) or (run(), [run(200), run(400)]))
    assert patched == [pytest.approx(plain, abs=1e-5)] * 2


def test_stock_fails_in_the_forward_if_the_other_mode_has_prefetched(release):
    if not within(release, "<=0.15.3"):
        pytest.skip("there is only one coordinator")
    with pytest.raises(RanksFailed, match=r"AssertionError: .*INFLIGHT"):
        on_ranks(on_engine, None, ONLY_THE_MIDDLE)


def test_a_frozen_tower_that_gets_no_backward_is_left_alone():
    stock, patched = (
        on_ranks(lambda it=plugin: on_engine(it, {"tower": False}, evaluations=0)) for plugin in (None, {})
    )
    assert patched == (stock[0], 0)
