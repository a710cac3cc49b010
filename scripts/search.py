"""Searches for cases in which patched DeepSpeed disagrees with plain PyTorch, and shrinks what it finds.

Exits with 1 if a run is silently wrong, if the live audit accuses a right one, or if the plugin makes one crash or hang
that stock gets through.
"""

import argparse
import re
import sys
from collections import Counter

from maintenance.releases import use_release
from maintenance.search import SEARCHED, classify, draw_case, is_valid
from maintenance.shrinking import shrink

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.ranks import reusing_ranks
from ds_gradfix.verify.replay.case import TOLERANCES
from ds_gradfix.verify.replay.trial import run_trial


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="default: the installed release")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shrink", type=int, default=10, metavar="N", help="shrink the first N findings")
    options = parser.parse_args()
    if options.deepspeed:
        use_release(options.deepspeed)
    release = installed_release() or ""

    counts: Counter[str] = Counter()
    loud: dict[str, list[int]] = {}
    worst: dict[float, float] = {}  # by the replay's tolerance, which stands for the lowest precision
    findings = 0
    for seed in range(options.first_seed, options.first_seed + options.cases):
        case = draw_case(seed, release)
        kind, outcome = classify(case)
        counts[kind] += 1
        if kind == "right":
            worst[case.tolerance] = max(worst.get(case.tolerance, 0), outcome.audit_error)
        if kind == "stock fails too":
            loud.setdefault(re.sub(r"\d+", "N", str(outcome))[:110], []).append(seed)
        elif kind in ("silent", "broken by the plugin", "accused"):
            findings += 1
            if findings <= options.shrink:
                case = shrink(
                    case, lambda each: is_valid(each, release), lambda each, kind=kind: classify(each)[0] == kind
                )
                outcome = run_trial(case, SEARCHED)
            print(f"seed {seed}, {kind}: {case}", outcome, *outcome.warnings, sep="\n    ", flush=True)
    for text, seeds in loud.items():
        print(f"{len(seeds):5} x {text} (seed {seeds[0]})")
    errors = (f"{worst[each]:.2g} in {name}" for name, each in TOLERANCES.items() if each in worst)
    print("The audit's largest error in a right run:", ", ".join(errors))
    print(f"DeepSpeed {release}, {options.cases} cases:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
    return 1 if findings else 0


if __name__ == "__main__":
    with reusing_ranks():
        sys.exit(main())
