"""Turns the stages' reports into one record, and words it for the user."""

from collections.abc import Mapping, Sequence

from ..compat import adapters, parallel
from ..compat.optimizers.adapter import OptimizerAdapter
from ..plan import PatchState, plan
from ..run_info import ZERO_FAMILIES, Run, Symptom, name_stage
from ..settings import Settings
from ..utils.lazy import accelerator, torch
from .record import AuditRecord, AuditReport, Discrepancy, Finding, percent

# The script or the config brings these about, and their explanations say what to do.
_NOT_FOR_UPSTREAM = (Symptom.EDIT, Symptom.LEARNING_RATE, Symptom.STEPS, Symptom.ROUNDED_REDUCTION, Symptom.ROUNDED_SUM)


def distinct_faults(reports: Sequence[AuditReport]) -> list[Discrepancy]:
    """Drop the repeats, since tensor-parallel ranks find the same faults in the parameters that they share."""
    faults = {(each.kind, each.symptom, each.headline): each for report in reports for each in report.faults}
    # Only the last pipeline stage sees the loss's factor. To the others, a tied weight is then wrong without a pattern.
    clear = [each for each in faults.values() if each.kind == "gradient" and each.symptom is not Symptom.OTHER]
    explained = {name for each in clear for name in each.parameters}
    return [each for each in faults.values() if each.symptom is not Symptom.OTHER or set(each.parameters) - explained]


def make_record(step: int, reports: Sequence[AuditReport], findings: list[Finding]) -> AuditRecord:
    not_judged = {check: why for report in reversed(reports) for check, why in report.not_judged.items()}
    failed = {*not_judged, *(finding.kind for finding in findings)}
    checks = dict.fromkeys(check for report in reports for check in report.checks)
    error = max((report.error for report in reports if report.error is not None), default=None)
    return AuditRecord(step, error, findings, tuple(check for check in checks if check not in failed), not_judged)


def make_findings(
    faults: Sequence[Discrepancy], occasion: str, adapter: OptimizerAdapter, settings: Settings
) -> list[Finding]:
    has_wrong_order = any(fault.symptom is Symptom.ORDER for fault in faults)  # That causes the other faults too.
    return [
        _make_finding(each, occasion, adapter, settings, not has_wrong_order and each.symptom not in _NOT_FOR_UPSTREAM)
        for each in faults
    ]


def _make_finding(
    fault: Discrepancy, occasion: str, adapter: OptimizerAdapter, settings: Settings, to_report: bool
) -> Finding:
    run = adapters.describe(adapter)
    known = [
        each
        for each in plan(run.release, run, settings)
        if each.state is not PatchState.ACTIVE and fault.symptom in each.patch.symptoms and each.patch.needed(run)
    ]
    lines = [f"Audit of {occasion}: {fault.headline}", fault.explanation]
    for each in known:
        if not each.patch.repairs:
            lines.append(
                f"This fits a known defect of your DeepSpeed release: {each.patch.name}. {each.patch.workaround}"
            )
    if repairs := [each for each in known if each.patch.repairs]:
        names = ", ".join(each.patch.name for each in repairs)
        way = "turn observe off" if settings.observe else "see in ds_gradfix.status() why its patch is off"
        aim = "get an error that names the cause" if all(it.patch.only_explains for it in repairs) else "repair it"
        lines.append(f"This fits a known defect of your DeepSpeed release: {names}. To {aim}, {way}.")
    if to_report and not known:
        lines.append(f"No known defect fits. To report it, give this text, your config, and: {_set_up(run, adapter)}.")
    text = "\n  ".join(filter(None, lines))
    return Finding(fault.kind, tuple(fault.parameters), text, tuple(each.patch.name for each in known))


def _set_up(run: Run, adapter: OptimizerAdapter) -> str:
    features = ("offload", "overlap_comm", "pipeline", "moe", "tensor_parallel", "sequence_parallel")
    zero = name_stage(run.stage)
    return ", ".join(
        [
            f"DeepSpeed {run.release}",
            f"torch {torch.__version__} on {accelerator().device_name()}",
            zero if run.family in ZERO_FAMILIES else f"{zero} ({run.family.value})",
            run.precision,
            type(adapter.inner).__name__,
            f"data-parallel size {parallel.data_parallel_size(adapter.engine)}",
            f"accumulation count {run.accumulation_steps}",
            *(name for name in features if getattr(run, name)),
        ]
    )


def all_clear(records: Sequence[AuditRecord], extent: Mapping[str, str]) -> str:
    """Word the result of the first audits. It claims only what has passed in all of them."""
    passed = [check for check in records[0].passed if all(check in record.passed for record in records)]
    passed = [f"{check} ({extent[check]})" if check in extent else check for check in passed]
    errors = [record.error for record in records if record.error is not None]
    not_judged = {check: why for record in records for check, why in record.not_judged.items()}
    parts = [f"Audit of the first {len(records)} updates: no fault found."]
    if errors:
        parts.append(f"The gradient is within {percent(max(errors))} of plain PyTorch's in every tensor judged.")
    if passed:
        parts.append(f"Passed: {', '.join(passed)}.")
    if not_judged:
        parts.append(f"Not judged: {'; '.join(f'{check} ({why})' for check, why in not_judged.items())}.")
    return " ".join(parts)
