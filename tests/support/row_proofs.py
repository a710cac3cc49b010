"""What the scenario of a stop must show. The real rows and the rows that the tests define share this proof."""

from maintenance.measuring import was_stopped

from ds_gradfix.verify.harness.outcome import fails_as_stock


def assert_stop_is_right(scenario):
    """The run is stopped on every rank if it would be wrong, and only then. Returns whether it was stopped."""
    name, stock, patched = scenario.patch, scenario.run(None), scenario.run({})
    if fails_as_stock(patched, stock):  # Stock crashes before the defect can show.
        return False
    is_stopped = was_stopped(scenario, patched)
    assert stock.problems or not is_stopped, f"stock is {stock}, and the patched run is {patched}"
    if not is_stopped:  # Stock may be wrong here by a defect that another patch repairs.
        assert patched.problems == [] and name not in patched.reported
        return False
    assert all("GradfixError" in error.text for error in patched.rank_errors)
    # No other patch cures it, or the stop would be needless.
    disabled = scenario.run({"disable": [name]})
    assert disabled.problems and not was_stopped(scenario, disabled)
    return True
