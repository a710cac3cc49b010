"""The declarations, the measured results and the pages must agree."""

import re

import pytest
from helpers import ROOT

from ds_gradfix import facts
from ds_gradfix.patches import PATCH_NAMES, PATCHES
from ds_gradfix.verify import matrix
from ds_gradfix.verify.matrix import Row

PAGES = ROOT / "patches"
RESULTS = matrix.read_all(PAGES / "results")
each_patch = pytest.mark.parametrize("patch", PATCHES, ids=PATCH_NAMES)


def test_the_tested_releases_are_those_measured_in_full_without_a_failure():
    assert list(facts.tested_releases()) == matrix.passed(RESULTS) == list(reversed(RESULTS))


@each_patch
def test_the_declared_range_is_the_measured_one(patch):
    assert matrix.disagreements(patch, RESULTS) == []


def test_the_matrix_page_is_up_to_date():
    assert (PAGES / "README.md").read_text(encoding="utf-8") == matrix.render_page(RESULTS), "run scripts/matrix.py"


@each_patch
def test_each_page_states_the_declared_range(patch):
    page = (PAGES / f"{patch.name}.md").read_text(encoding="utf-8")
    assert page.startswith(f"# {patch.name}\n\n**Releases:** {matrix.ranges_of(patch)}\n")


def test_no_page_is_left_over():
    assert {path.stem for path in PAGES.glob("*.md")} == {"README", *PATCH_NAMES}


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
