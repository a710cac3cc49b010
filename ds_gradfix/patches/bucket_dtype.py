"""ZeRO-1/2 keeps a bucket for each dtype that it communicates in, and in two places goes by the weight's dtype."""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import ReportBucket
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Harm, Run
from .patch import EVERY_RELEASE, Affected, Patch


def report_all_buckets(report: ReportBucket, adapter: Zero12Adapter) -> object:
    if report.dtype is not None and not adapter.has_bucket(report.dtype):
        report.dtype = None
        report.acted()
    return report.proceed()


def find_large_gradient(reduce: Call, adapter: Zero12Adapter) -> object:
    reduce.acted(adapter.refile_large_gradient())
    return reduce.proceed()


def _converts(run: Run) -> bool:
    key, default = "communication_data_type", run.precision
    if run.sequence_parallel:
        key, default = f"seq_parallel_{key}", "fp32"
    return run.autocast is not None or str(run.setting(key, default)).lower() != run.precision


PATCH = Patch(
    name="bucket-dtype",
    summary='The backward raises a KeyError with a dtype, or "exceeds dimension size".',
    affects=(
        Affected(
            (">=0.17.2,<=0.18.1",),
            "ZeRO-1/2 with torch_autocast, or that communicates in another dtype than the weights'",
            lambda run: run.family is Family.ZERO12 and _converts(run),
            [points.REPORT_BUCKET.on(report_all_buckets), points.REDUCE_BUCKET.on(find_large_gradient)],
            exact=True,
        ),
    ),
    precondition="the gradients do not fit into one reduce_bucket_size",
    harm=Harm.CRASH,
    always_affects=(
        Affected(
            EVERY_RELEASE,
            "the bucket that Trainer and accelerate choose, which is smaller than a transformer's largest weight",
            lambda run: run.setting("zero_optimization.reduce_bucket_size") == "auto" and run.contiguous_gradients,
        ),
    ),
)
