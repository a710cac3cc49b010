"""The declarations, the measured results and the pages must agree."""

import re
from dataclasses import replace

import pytest
from helpers import ROOT
from maintenance import matrix, matrix_pages, results, upstream
from maintenance.fingerprint import fingerprint
from maintenance.results import MatrixTarget, Row, Stock
from maintenance.stacks import listed_stacks

from ds_gradfix import versions
from ds_gradfix.patches import PATCHES, WITH_PAGES
from ds_gradfix.verify.harness.outcome import Outcome, Problem
from ds_gradfix.verify.scenarios import SCENARIOS, STACK_SCENARIOS

PAGES = ROOT / "patches"
MATRIX, STACKS = results.read_matrix(), listed_stacks()
each_patch = pytest.mark.parametrize("patch", [each for each in PATCHES if each.on_cpu], ids=lambda each: each.name)
each_page = pytest.mark.parametrize("patch", PATCHES[: len(WITH_PAGES)], ids=WITH_PAGES)


def test_the_tested_releases_are_those_with_results():
    assert versions.tested_releases() == tuple(
        each.release for each in reversed(MATRIX) if MATRIX[each] and not each.stack
    )


def test_no_stored_result_is_a_failure():
    assert [(str(target), name) for target, rows in MATRIX.items() for name in matrix.failed_ids(rows)] == []


@pytest.mark.parametrize("target", results.pinned_targets(), ids=str)
def test_every_scenario_is_measured_on_the_pinned_versions(target):
    assert matrix.missing_ids(target, MATRIX[target]) == [], "run scripts/matrix.py"


@each_patch
def test_the_declared_range_is_the_measured_one(patch):
    assert matrix.disagreements(patch, MATRIX) == []


@each_patch
def test_each_defect_shows_on_some_version(patch):
    for name in {each.proves for each in results.BY_ID.values() if each.patch == patch.name}:
        cells = (matrix.cell(target, rows, patch.name, name) for target, rows in MATRIX.items())
        assert (matrix.REPAIRED if patch.repairs else matrix.REPORTED) in cells, (
            f"measure {name!r} on a release that has the defect"
        )


def test_the_measured_libraries_include_every_minor_version_of_transformers():
    minors = {tuple(map(int, stack.transformers.split(".")[:2])) for stack in STACKS}
    assert minors == {(4, minor) for minor in range(38, 58)} | {(5, minor) for minor in range(max(minors)[1] + 1)}
    assert f"transformers=={STACKS[-1].transformers}\n" in (ROOT / "requirements-dev.txt").read_text()


def test_each_pair_of_releases_and_condition_has_a_scenario():
    pairs = {(patch.name, each.name) for patch in PATCHES for each in patch.affects}
    assert len(pairs) == sum(len(patch.affects) for patch in PATCHES)
    # These two do not show as a wrong update in one run. test_overlap_comm.py and test_onebit.py prove them.
    others = {("overlap-comm", "rewind"), ("onebit-variance", "unscaled checkpoint")}
    others |= {("large-partition", ""), ("quantized-scale", ""), ("quantized-edits", "")}  # These need GPUs.
    others.add(("lightning-division", ""))  # It needs Lightning, and test_lightning_division.py proves it.
    others.add(("cpu-adam-strides", ""))  # It needs the compiled kernel, and test_upstream_rows.py proves it.
    assert {(each.patch, each.proves) for each in (*SCENARIOS, *STACK_SCENARIOS)} == pairs - others


def test_a_range_that_is_too_wide_for_one_condition_is_reported():
    (patch,) = (each for each in PATCHES if each.name == "moe-scale")
    wide = replace(patch, affects=tuple(replace(each, releases=patch.releases) for each in patch.affects))
    (finding,) = matrix.disagreements(wide, MATRIX)
    assert "without ZeRO-1/2, but not needed for that, on 0.15.3," in finding and finding.endswith("0.14.1")
    assert matrix.disagreements(wide, {target: {} for target in MATRIX}) == []


def test_a_range_that_is_too_narrow_is_reported():
    (patch,) = (each for each in PATCHES if each.name == "fp32-clip")
    narrow = replace(patch, affects=tuple(replace(each, releases=("<0",)) for each in patch.affects))
    assert matrix.disagreements(narrow, MATRIX) == ["fp32-clip is not declared, but needed, on 0.13.2"]


def test_a_named_defect_that_is_gone_shows_as_a_range_to_correct():
    (patch,) = (each for each in PATCHES if each.name == "flat-shards")
    fixed = {MatrixTarget("0.18.9"): {"flat-shards/zero2": Row(Stock("right"), "", "false alarm")}}
    (finding,) = matrix.disagreements(patch, fixed)
    assert finding.endswith("but not needed for that, on 0.18.9")


def test_the_fingerprint_follows_the_code(tmp_path):
    def of(source):
        (tmp_path / "module.py").write_text(source)
        return fingerprint.__wrapped__(tmp_path)

    assert of("x = 0") == of("x = 0") != of("x = 1")


def test_reported_only_is_told_from_the_plan_and_not_from_the_warnings_words():
    wrong = Outcome([Problem("update", "")], warnings=["This config trains wrongly"])
    assert matrix.patched_verdict(wrong) == "wrong"
    assert matrix.patched_verdict(replace(wrong, warnings=["Other words"], reported=["onecycle-stairs"])) == "warned"


def test_the_generated_pages_are_up_to_date():
    for page, text in matrix_pages.render(MATRIX).items():
        assert page.read_text(encoding="utf-8") == text, "run scripts/matrix.py"


@each_page
def test_each_page_states_the_declared_range(patch):
    page = (PAGES / f"{patch.name}.md").read_text(encoding="utf-8")
    start = f"# {patch.name}\n\n**{'Libraries' if patch.libraries else 'Releases'}:** {matrix_pages.ranges_of(patch)}\n"
    assert page.startswith(start), f"begin patches/{patch.name}.md with these lines:\n{start}"


@each_page
def test_each_page_says_what_upstream_has(patch):
    assert re.search(
        r"^\*\*Upstream:\*\* (\[|no report)", (PAGES / f"{patch.name}.md").read_text(encoding="utf-8"), re.M
    )


def test_every_upstream_fix_maps_to_a_patch_a_test_or_a_limit():
    fixes, tests = upstream.read_fixes(), (ROOT / "tests" / "audit" / "test_upstream_rows.py").read_text()
    outcomes = {patch.name: "repaired" if patch.repairs else "named" for patch in PATCHES}
    outcomes.update(dict.fromkeys(re.findall(r"^def (test_\w+)", tests, re.M), "caught"))
    assert [fix for fix in fixes if fix.outcome != outcomes.get(fix.by, "limit")] == []
    assert len(fixes) == 101 and sum(fix.outcome != "limit" for fix in fixes) >= 90


def test_no_page_is_left_over():
    assert {path.stem for path in PAGES.glob("*.md")} == {"README", "gpu", "stacks", "upstream", *WITH_PAGES}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (Row(Stock("right"), "", "right"), matrix.NOT_AFFECTED),
        (Row(Stock("wrong"), "right", "right"), matrix.NOT_AFFECTED),  # Another patch has repaired it.
        (Row(Stock("wrong"), "wrong", "right"), matrix.REPAIRED),
        (Row(Stock("hang"), "hang", "right"), matrix.REPAIRED),
        (Row(Stock("wrong"), "", "warned"), matrix.REPORTED),
        (Row(Stock("crash"), "crash", "crash"), matrix.COULD_NOT_RUN),
        (Row(Stock("crash"), "crash", "wrong"), matrix.FAILED),
        (Row(Stock("right"), "", "changed"), matrix.FAILED),
        (Row(Stock("wrong"), "wrong", "crash"), matrix.FAILED),
    ],
)
def test_what_a_row_says_about_its_patch(row, expected):
    assert matrix.cell(MatrixTarget("0.13.2"), {"flat-shards/zero2": row}, "flat-shards") == expected
