"""Has the gradient check judge simulated reductions over many ranks: healthy ones, and ones with one wrong part.

Each reduction draws its ranks' gradients from a pool, in a new order and with new sizes. A quarter of the pools are
a small GPT-2's real gradients. The others are noise, of which the ranks or groups of them have some share in common.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from maintenance.simulated_ranks import Parts, in_clusters, judge, noise, of_language_model

SIZES = {64: torch.bfloat16, 1024: torch.bfloat16, 4096: torch.float32}
COMMON_SHARES = (0, 0.01, 0.03, 0.1, 0.5)
FINE = 0.05  # Below this much rounding, every wrong part should be named.


def pools(ranks: int, real: Parts, width: int) -> Iterator[tuple[str, Parts]]:
    yield from (("noise", noise(ranks, common, seed, width=width)) for seed, common in enumerate(COMMON_SHARES))
    yield "groups", in_clusters(noise(ranks, 0.01, 9, width=width), 16, 0.5)
    yield from [("GPT-2", real)] * 2


def measure(ranks: int, dtype: torch.dtype, real: Parts, options: argparse.Namespace) -> Counter[str]:
    counts: Counter[str] = Counter()
    for kind, pool in pools(ranks, real, options.width):
        for turn in range(-(-options.healthy // 8)):
            order = torch.randperm(len(pool.values))[:ranks]
            parts = pool.of(
                order.sort().values.roll(turn) if kind == "groups" else order,
                2.0 ** -torch.randint(1 + turn % 3, (ranks,)),
            )
            healthy = judge(parts, dtype)
            counts.update({"healthy": 1, "falsely accused": healthy.is_off or healthy.named is not None})
            counts["rounded by over 10%"] += healthy.is_rounded
            if turn % 3 == 0 and turn < 3 * options.faults and healthy.error < FINE and kind != "groups":
                rank, weight = int(torch.randint(ranks, ())), 2 * (turn % 2)
                counts.update({"planted": 1, "named": judge(parts, dtype, {rank: weight}).named == (rank, weight)})
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--healthy", type=int, default=1000, help="reductions of each size")
    parser.add_argument("--faults", type=int, default=6, help="planted ones for each pool")
    parser.add_argument("--width", type=int, default=1024, help="of a fingerprint. The audit would choose 1024")
    options = parser.parse_args()
    real = of_language_model(max(SIZES), options.width)
    for ranks in options.ranks:
        dtype = SIZES[ranks]
        print(f"{ranks} ranks in {dtype}:", dict(measure(ranks, dtype, real, options)), flush=True)


if __name__ == "__main__":
    main()
