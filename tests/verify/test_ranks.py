"""The harness that runs a function on real ranks."""

import os

import pytest

from ds_gradfix.verify.harness.outcome import Outcome
from ds_gradfix.verify.harness.ranks import RanksFailed, from_all_ranks, run_ranks


def test_each_rank_gets_the_values_of_all():
    assert run_ranks(lambda: from_all_ranks(os.environ["RANK"])) == [["0", "1"]] * 2


def test_the_stack_of_a_rank_that_aborts_goes_into_its_failure_and_not_to_the_terminal():
    def gives_up():
        os.abort()

    with pytest.raises(RanksFailed, match=r"(?s)The rank died.*Fatal Python error: Aborted.*in gives_up"):
        run_ranks(gives_up, ranks=1)


@pytest.mark.parametrize(("error", "shown"), [(0, "0.01%"), (8e-8, "0.01%"), (3.1e-4, "0.04%"), (0.0123, "1.23%")])
def test_a_right_run_shows_its_error_as_a_bound_in_percent(error, shown):
    assert str(Outcome(worst_error=error)) == f"right: within {shown}"
