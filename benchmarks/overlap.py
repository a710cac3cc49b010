"""Prints how much communication ZeRO-2 hides, and how much memory record_stream holds, stock and patched.

The figures come from the stream checker's model. They are counted, not timed, and are the same on every machine.
"""

from __future__ import annotations

import argparse
import json
from typing import Any

from shared import one_reduce_per_rank, print_table, use_release

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.plugin import Plugin
from ds_gradfix.verify.scenarios.streams import HEAD_FITS, overlapping
from ds_gradfix.verify.streams.check import check_streams


def settings() -> dict[str, dict[str, Any]]:
    return {
        "head larger than the bucket": {},
        "head fits": HEAD_FITS,
        "every weight oversized": {"reduce_bucket_size": 12},
        "reduce_scatter off": {"reduce_scatter": False},
        "multi-rank allreduce off": one_reduce_per_rank(installed_release() or ""),
    }


def measure(zero: dict[str, Any], plugin: Plugin | None) -> dict[str, float]:
    reports = check_streams(overlapping(zero), plugin, schedules=0)
    return {
        "overlap": reports[0].overlap,
        "held_bytes": max(report.held_bytes for report in reports),
        "hazards": len({hazard for report in reports for hazard in report.hazards}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="measure this release instead of the installed one")
    parser.add_argument("--stock-only", action="store_true")
    parser.add_argument("--json", action="store_true", help="print the rows as one line of JSON")
    options = parser.parse_args()
    if options.deepspeed:
        use_release(options.deepspeed)
    plugins: dict[str, Plugin | None] = {"stock": None} if options.stock_only else {"stock": None, "patched": {}}
    rows: list[dict[str, Any]] = [
        {"name": name, **{label: measure(zero, plugin) for label, plugin in plugins.items()}}
        for name, zero in settings().items()
    ]
    if options.json:
        print(json.dumps(rows))
        return
    print(f"DeepSpeed {installed_release()}, {' -> '.join(plugins)}")
    columns = {"overlap": ".0%", "held_bytes": "d", "hazards": "d"}

    def cells(row: dict[str, Any]) -> list[str]:
        return [" -> ".join(format(row[label][key], style) for label in plugins) for key, style in columns.items()]

    print_table(["Setting", "Overlap", "Bytes held", "Hazards"], ([row["name"], *cells(row)] for row in rows))


if __name__ == "__main__":
    main()
