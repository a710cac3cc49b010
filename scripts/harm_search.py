"""Looks for ordinary scripts that work on stock DeepSpeed, and that the plugin changes, stops or accuses.

Exits with 1 if it finds one.
"""

import argparse
import re
import sys
from collections import Counter

from harm.search import draw_script, is_valid
from harm.suite import SUITE
from harm.verdict import HARMED, NO_YARDSTICK, judge
from maintenance.releases import use_release
from maintenance.shrinking import shrink

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.ranks import reusing_ranks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="default: the installed release")
    parser.add_argument("--suite", nargs="?", const=".", metavar="REGEX", help="the fixed scripts, and no random ones")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shrink", type=int, default=10, metavar="N", help="shrink the first N findings")
    options = parser.parse_args()
    if options.deepspeed:
        use_release(options.deepspeed)
    release = installed_release() or ""
    if options.suite:
        scripts = {name: script for name, script in SUITE.items() if re.search(options.suite, name)}
    else:
        seeds = range(options.first_seed, options.first_seed + options.cases)
        scripts = {f"seed {seed}": draw_script(seed, release) for seed in seeds}

    counts: Counter[str] = Counter()
    for name, script in scripts.items():
        kind, detail, not_judged = judge(script)
        counts[kind] += 1
        if kind == HARMED and counts[kind] <= options.shrink:
            script = shrink(script, lambda each: is_valid(each, release), lambda each: judge(each).kind == HARMED)
            detail = judge(script).detail
        shown = f"\n    {script}" if kind in (HARMED, NO_YARDSTICK) else ""
        audit = f" (the audit left out: {', '.join(not_judged)})" if not_judged else ""
        verdict = f"{kind}: {detail}" if detail else kind
        print(f"{name}: {verdict}{audit}{shown}", flush=True)
    print(f"DeepSpeed {release}, {len(scripts)} scripts:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
    return 1 if counts[HARMED] else 0


if __name__ == "__main__":
    with reusing_ranks():
        sys.exit(main())
