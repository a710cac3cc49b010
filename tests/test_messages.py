"""The plugin's messages reach the user once, whatever the application does to logging."""

import math

import pytest
from helpers import all_warnings, build, run_python

from ds_gradfix.verify.replay.case import Case, InjectedFault

OWN_CLASS = """
class Quiet(logging.Logger):
    def __init__(self, name):
        super().__init__(name)
        self.addFilter(lambda record: record.levelno >= logging.WARNING)
logging.setLoggerClass(Quiet)"""


@pytest.mark.parametrize(
    ("before", "after", "times"),
    [
        ("", "", 1),
        ("", "logging.basicConfig()", 1),
        ("", "logging.basicConfig(stream=sys.stdout)", 1),
        ("", "logging.basicConfig(filename=os.devnull)", 1),
        ("", "logging.basicConfig(); logging.root.handlers[0].setLevel('WARNING')", 1),
        ("", "logging.basicConfig(); logging.root.handlers[0].addFilter(lambda record: record.name == 'app')", 1),
        ("", "logging.config.dictConfig({'version': 1})", 1),
        (OWN_CLASS, "", 1),
        ("", "logging.getLogger('ds_gradfix').setLevel('WARNING')", 0),
        ("logging.getLogger('ds_gradfix').addFilter(lambda record: False)", "", 0),
    ],
)
def test_a_message_shows_once_unless_its_own_logger_is_silenced(before, after, times):
    lines = ["import logging.config, os, sys", before, "from ds_gradfix import messages", after, "messages.info('hi!')"]
    done = run_python("\n".join(lines))
    assert (done.stdout + done.stderr).count("hi!") == times


def test_with_two_engines_a_warning_says_whose_it_is():
    def work():
        trainees = [build(Case()), build(Case(fault=InjectedFault(math.nan, step=0)))]
        for trainee in trainees:
            trainee.step(0)

    (warning,) = all_warnings(work)
    assert warning.startswith("Step 1 was skipped") and warning.endswith("[engine 2, Model]")
