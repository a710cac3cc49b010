"""Gives the benchmarks the tools in scripts/, which are not installed."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "scripts"))
from maintenance.markdown import print_table
from maintenance.releases import one_reduce_per_rank, use_release
from maintenance.wide_matmul import half_matmul_in_fp32

__all__ = ["half_matmul_in_fp32", "one_reduce_per_rank", "print_table", "use_release"]
