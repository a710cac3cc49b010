"""The declarations, the measured results and the pages must agree."""

import re
from dataclasses import replace

import pytest
from helpers import ROOT
from maintenance import matrix, stack_matrix, upstream
from maintenance.fingerprint import fingerprint
from maintenance.matrix import Row

from ds_gradfix import facts
from ds_gradfix.patches import PATCHES, WITH_PAGES
from ds_gradfix.verify.harness.outcome import Outcome, Problem
from ds_gradfix.verify.scenarios import SCENARIOS, STACK_SCENARIOS

PAGES = ROOT / "patches"
RESULTS = matrix.read_all(PAGES / "results")
STACKS = stack_matrix.read_all()
each_patch = pytest.mark.parametrize("patch", [each for each in PATCHES if each.on_cpu], ids=lambda each: each.name)
each_page = pytest.mark.parametrize("patch", PATCHES[: len(WITH_PAGES)], ids=WITH_PAGES)


def test_the_tested_releases_are_those_measured_in_full_without_a_failure():
    assert list(facts.tested_releases()) == matrix.passed(RESULTS) == list(reversed(RESULTS))


@each_patch
def test_the_declared_range_is_the_measured_one(patch):
    assert (stack_matrix.needless(patch, STACKS) if patch.libraries else matrix.disagreements(patch, RESULTS)) == []


def test_no_cell_of_the_stack_matrix_is_wrong_or_missing_and_its_page_is_up_to_date():
    assert stack_matrix.failures(STACKS) == []
    page = stack_matrix.PAGE.read_text(encoding="utf-8")
    assert page.partition(stack_matrix.MARK)[2] == stack_matrix.render(STACKS), "run scripts/stack_matrix.py"


def test_the_stacks_hold_every_minor_version_of_transformers():
    minors = {tuple(map(int, stack.transformers.split(".")[:2])) for stack in STACKS}
    assert minors == {(4, minor) for minor in range(38, 58)} | {(5, minor) for minor in range(max(minors)[1] + 1)}
    assert f"transformers=={list(STACKS)[-1].transformers}\n" in (ROOT / "requirements-dev.txt").read_text()


def test_each_pair_of_releases_and_condition_has_a_scenario():
    pairs = {(patch.name, each.name) for patch in PATCHES for each in patch.affects}
    assert len(pairs) == sum(len(patch.affects) for patch in PATCHES)
    # These two do not show as a wrong update in one run. test_overlap_comm.py and test_onebit.py prove them.
    others = {("overlap-comm", "rewind"), ("onebit-variance", "unscaled checkpoint")}
    others |= {("large-partition", ""), ("quantized-scale", ""), ("quantized-edits", "")}  # these need GPUs
    assert {(each.patch, each.proves) for each in (*SCENARIOS, *STACK_SCENARIOS)} == pairs - others


def test_a_range_that_is_too_wide_for_one_condition_shows():
    (patch,) = (each for each in PATCHES if each.name == "moe-scale")
    wide = replace(patch, affects=tuple(replace(each, releases=patch.releases) for each in patch.affects))
    (finding,) = matrix.disagreements(wide, RESULTS)
    assert "without ZeRO-1/2, but not needed for that, on 0.15.3," in finding and finding.endswith("0.14.1")


def test_the_fingerprint_follows_the_code_and_not_its_comments(tmp_path):
    def of(source):
        (tmp_path / "module.py").write_text(source)
        return fingerprint.__wrapped__(tmp_path)

    assert of("x = 0") == of('"""Text."""\nx = (0)  # why') != of("x = 1")
    assert matrix.stale_rows({"old": Row("", "", ""), "new": Row("", "", "", fingerprint())}) == ["old"]


def test_reported_only_is_told_from_the_plan_and_not_from_the_warnings_words():
    wrong = Outcome([Problem("update", "")], warnings=["This config trains wrongly"])
    assert matrix.patched_verdict(wrong) == "wrong"
    assert matrix.patched_verdict(replace(wrong, warnings=["Other words"], reported=["tiled-loss"])) == "warned"


def test_a_crash_is_excused_only_by_the_same_error_on_stock():
    patched, same, other = (Outcome([Problem("crash", text)]) for text in ("KeyError: 1", "KeyError: 2", "TypeError"))
    verdicts = [matrix.patched_verdict(patched, stock=each) for each in (same, other)]
    assert [matrix.is_failure(Row("crash", "", each)) for each in verdicts] == [False, True]


def test_the_matrix_page_is_up_to_date():
    assert (PAGES / "README.md").read_text(encoding="utf-8") == matrix.render_page(RESULTS), "run scripts/matrix.py"


@each_page
def test_each_page_states_the_declared_range(patch):
    page = (PAGES / f"{patch.name}.md").read_text(encoding="utf-8")
    assert page.startswith(
        f"# {patch.name}\n\n**{'Libraries' if patch.libraries else 'Releases'}:** {matrix.ranges_of(patch)}\n"
    )


@each_page
def test_each_page_says_what_upstream_has(patch):
    assert re.search(
        r"^\*\*Upstream:\*\* (\[|no report)", (PAGES / f"{patch.name}.md").read_text(encoding="utf-8"), re.M
    )


def test_every_fix_of_upstreams_ends_in_something_that_exists():
    fixes, tests = upstream.read_fixes(), (ROOT / "tests" / "test_upstream_rows.py").read_text()
    outcomes = {patch.name: "repaired" if patch.repairs else "named" for patch in PATCHES}
    outcomes.update(dict.fromkeys(re.findall(r"^def (test_\w+)", tests, re.M), "caught"))
    assert [fix for fix in fixes if fix.outcome != outcomes.get(fix.by, "limit")] == []
    assert len(fixes) == 100 and sum(fix.outcome != "limit" for fix in fixes) >= 90
    for page, text in upstream.render().items():
        assert page.read_text(encoding="utf-8").partition(upstream.MARK)[2] == text, "run scripts/matrix.py"


def test_no_page_is_left_over():
    assert {path.stem for path in PAGES.glob("*.md")} == {"README", *WITH_PAGES}


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *PAGES.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (Row("right", "", "right"), matrix.NOT_AFFECTED),
        (Row("wrong", "right", "right"), matrix.NOT_AFFECTED),  # another patch's doing
        (Row("wrong", "wrong", "right"), matrix.REPAIRED),
        (Row("hang", "hang", "right"), matrix.REPAIRED),
        (Row("wrong", "", "warned"), matrix.REPORTED),
        (Row("crash", "crash", "crash"), matrix.COULD_NOT_RUN),
        (Row("crash", "crash", "wrong"), matrix.FAILED),
        (Row("right", "", "changed"), matrix.FAILED),
        (Row("wrong", "wrong", "crash"), matrix.FAILED),
    ],
)
def test_what_a_row_says_about_its_patch(row, expected):
    assert matrix.cell([row]) == expected
