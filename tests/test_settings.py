from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ds_gradfix
from ds_gradfix.patches import PATCH_NAMES
from ds_gradfix.settings import Settings, load_settings


def load(environ=None, **arguments):
    return load_settings(arguments, environ or {}, PATCH_NAMES)


def test_variables_are_read_and_arguments_win():
    environ = {"DS_GRADFIX_STRICT": "Yes", "DS_GRADFIX_AUDIT_EVERY": "7", "DS_GRADFIX_GRAD_NORM": "pre_clip"}
    assert load(environ, audit_every=0) == Settings(strict=True, audit_every=0, grad_norm="pre_clip")
    assert load({"DS_GRADFIX_DISABLE": ""}) == Settings()


@given(st.sets(st.sampled_from(PATCH_NAMES)), st.sampled_from([",", ":", ", ", " "]))
def test_a_list_reads_the_same_in_every_spelling(names, separator):
    assert load({"DS_GRADFIX_DISABLE": separator.join(names)}).disable == tuple(sorted(names))
    assert load(disable=names).disable == tuple(sorted(names))


@pytest.mark.parametrize(
    ("environ", "arguments", "expected"),
    [
        ({}, {"stirct": True}, "Did you mean strict.*max_skipped_steps"),
        ({"DS_GRADFIX_DISABLED": "init-step"}, {}, "Did you mean DS_GRADFIX_DISABLE"),
        ({"DS_GRADFIX": "2"}, {}, "DS_GRADFIX is '2'.*true"),
        ({}, {"disable": "init_step"}, "Did you mean init-step.*nonfinite-skip"),
        ({}, {"disable": 3}, "takes patch names"),
        ({}, {"grad_norm": "after"}, "post_clip, pre_clip"),
        ({}, {"audit_every": -1}, "whole number"),
        ({}, {"max_skipped_steps": True}, "whole number"),
        ({}, {"disable": "init-step", "enable": ["init-step"]}, "both disable and enable"),
    ],
)
def test_a_wrong_setting_lists_the_right_ones(environ, arguments, expected):
    with pytest.raises(ds_gradfix.GradfixError, match=expected):
        load(environ, **arguments)


def test_params_with_grad_finds_a_gradient_under_each_name_and_skips_frozen_parameters():
    holders = [SimpleNamespace(requires_grad=True, **{name: 0.0}) for name in ("grad", "main_grad", "grad_accum")]
    others = [SimpleNamespace(requires_grad=False, grad=1.0), SimpleNamespace(requires_grad=True, grad=None), object()]
    assert ds_gradfix.params_with_grad(iter(others + holders)) == holders
