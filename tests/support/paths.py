"""A model whose path is given to each forward, and the same training on DeepSpeed and in plain PyTorch."""

from dataclasses import replace

from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.replay import probe

WIDTH, LAYERS = 6, 5
EVERY_LAYER = tuple(range(LAYERS))


def make_model(reentrant=None):
    from torch.utils.checkpoint import checkpoint

    class Routed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in EVERY_LAYER)

        def forward(self, x, path):
            for layer in (self.layers[index] for index in path):
                x = x + (layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)).tanh()
            return x.float().square().mean()

    return Routed()


def rows(model, batch, rank):
    made = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(100 * batch + rank))
    return made.to(next(model.parameters()).dtype).requires_grad_()


def weights_of(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return torch.cat([param.detach().flatten().float() for param in model.parameters()])


def build(case, model):
    zero = {"reduce_bucket_size": 50, **case.zero}
    return probe.build(replace(case, zero=zero), model, torch.optim.SGD(model.parameters(), 0.1))


def train(case, path_of, reentrant=None):
    """`path_of(batch, rank)` lists the layers that a forward runs. Returns the engine."""
    engine = build(case, model := make_model(reentrant))
    for batch in range(case.steps * case.accumulation):
        engine.backward(engine(rows(model, batch, engine.global_rank), path_of(batch, engine.global_rank)))
        engine.step()
    return engine


def error_against_pytorch(case, path_of, model):
    """Relative to the whole change of the weights."""
    plain = make_model()
    start, optimizer = weights_of(plain), torch.optim.SGD(plain.parameters(), 0.1)
    for batch in range(case.steps * case.accumulation):
        for rank in range(case.ranks):
            (plain(rows(plain, batch, rank), path_of(batch, rank)) / case.ranks / case.accumulation).backward()
        if (batch + 1) % case.accumulation == 0:
            optimizer.step(), optimizer.zero_grad()
    return float((weights_of(model) - weights_of(plain)).norm() / (weights_of(plain) - start).norm())
