"""Measures how many of the scenarios that stock silently gets wrong are flagged by the audit, under `observe`.

The replay in plain PyTorch says which are wrong. It exits with 1 if the audit accuses a run that is right, or if
observing changes a run's weights or its error.
"""

import argparse
import sys
from collections import Counter

from maintenance.coverage import BROKEN, FALSE, FLAGGED, MISSED, audit_scenario, audited_scenarios
from maintenance.releases import use_release

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.ranks import reusing_ranks

CHANGED = "changed by observe"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="default: the installed release")
    parser.add_argument("--only", default="", metavar="PREFIX", help="only the scenarios whose name starts so")
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    options = parser.parse_args()
    if options.deepspeed:
        use_release(options.deepspeed)
    release = installed_release() or ""
    counts: Counter[str] = Counter()
    for scenario in (each for each in audited_scenarios(release) if each.id.startswith(options.only)):
        kind, outcome = audit_scenario(scenario)
        counts[kind] += 1
        named = any(scenario.patch in finding.patches for finding in outcome.findings)
        counts["of the flagged name their own patch"] += kind == FLAGGED and named
        if outcome.digest != scenario.run(None).digest:
            counts[CHANGED] += 1
            print(f"{scenario.id}: {CHANGED}", flush=True)
        if kind in (MISSED, FALSE, BROKEN) or (options.verbose and outcome.warnings):
            print(f"{scenario.id}: {kind}. The replay says {outcome}", *outcome.warnings, sep="\n    ", flush=True)
    print(f"DeepSpeed {release}:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return 1 if counts[FALSE] or counts[BROKEN] or counts[CHANGED] else 0


if __name__ == "__main__":
    with reusing_ranks():
        sys.exit(main())
