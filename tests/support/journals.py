"""Real runs that leave a journal, and the two commands that read one."""

import json

from helpers import ROOT, build

import ds_gradfix
from ds_gradfix.cli import main
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay import probe

VERSION_1 = ROOT / "tests" / "journal-version-1"


def record(folder, case, adjust=None, **settings):
    def work():
        ds_gradfix.apply(journal=folder, **settings)
        trainee = build(case, adjust=adjust)
        for step in range(case.steps):
            trainee.step(step)

    run_ranks(work, ranks=case.ranks)
    return folder


def record_regression(folder, case, seed=0, data_seed=0, rate=0.01, meddle=None, groups=None, loop=None, **settings):
    """Trains with Adam on 12 rows in each step, however many ranks and micro-batches share them.

    `groups` makes the optimizer's groups from the model. loop(engine, step) runs before each step, counting from 1.
    """

    def work():
        import torch

        ds_gradfix.apply(journal=folder, **settings)
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
        if meddle is not None:
            meddle(model)
        engine = probe.build(case, model, torch.optim.AdamW(groups(model) if groups else model.parameters(), rate))
        for step in range(case.steps):
            if loop is not None:
                loop(engine, step + 1)
            rows = torch.randn(12, 16, generator=torch.Generator().manual_seed(100 * data_seed + step))
            for part in rows.chunk(case.ranks)[probe.rank()].chunk(case.accumulation):
                output = engine(part.to(model[0].weight.dtype)).float()
                engine.backward((output - part[:, :8] - 1).square().mean())
                engine.step()

    run_ranks(work, ranks=case.ranks)
    return folder


def summaries_of(capsys, place):
    code, result = command(capsys, "report", place, "--json")
    assert code == 0, result
    return result["engines"]


def write_journal(path, records):
    path.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in records))
    return path


def lines_of(folder, engine=1):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in (folder / f"engine-{engine}.jsonl").open()]


def command(capsys, *arguments):
    capsys.readouterr()
    code = main(list(map(str, arguments)))
    output = capsys.readouterr()
    return code, json.loads(output.out) if "--json" in arguments and code < 2 else output.out + output.err
