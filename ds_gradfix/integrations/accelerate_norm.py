"""Lets accelerate's collectives take the reported norm, as they take stock's tensor. They refuse a number."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

from ..compat.reported_norm import ReportedNorm
from .integration import Function, Host, Integration


def _as_numbers(data: Any) -> Any:
    """Raises TypeError unless it holds nothing but norms."""
    if type(data) is ReportedNorm:
        return float(data)
    if type(data) is dict:
        return {key: _as_numbers(each) for key, each in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(_as_numbers, data))
    raise TypeError(type(data))


def _for_metrics(data: Any) -> Any:
    """A list of numbers is gathered as objects. That must stay so for a script that takes the norm for a float."""
    if type(data) in (list, tuple):
        with contextlib.suppress(TypeError):
            return _as_numbers(data)
    return data.detach() if type(data) is ReportedNorm else data


def integrate(module: Any, host: Host) -> None:
    def take_norm(original: Function) -> Function:
        """Every collective walks through its data with this function, which calls itself by name for each part."""

        @functools.wraps(original)
        def recursively_apply(func: Function, data: Any, *args: Any, **kwargs: Any) -> Any:
            is_refused = type(data) is ReportedNorm and kwargs.get("error_on_other_type") and host.on
            return original(func, data.detach() if is_refused else data, *args, **kwargs)

        return recursively_apply

    def take_norm_as_metric(original: Function) -> Function:
        @functools.wraps(original)
        def gather_for_metrics(*args: Any, **kwargs: Any) -> Any:
            if host.on:
                args, kwargs = tuple(map(_for_metrics, args)), {key: _for_metrics(each) for key, each in kwargs.items()}
            return original(*args, **kwargs)

        return gather_for_metrics

    host.wrap(importlib.import_module("accelerate.utils.operations"), "recursively_apply", take_norm)
    host.wrap(module, "Accelerator.gather_for_metrics", take_norm_as_metric)


NORM = Integration(
    name="accelerate-norm",
    summary="Lets accelerate's collectives take the reported norm.",
    module="accelerate.accelerator",
    install=integrate,
)
