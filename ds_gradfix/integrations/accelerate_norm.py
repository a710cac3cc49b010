"""Lets accelerate's collectives take the reported norm, as they take stock's tensor. They refuse a number."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

from ..compat.reported_norm import ReportedNorm
from .integration import Function, Host, Integration


def _is_norm(data: Any) -> bool:
    return type(data) is ReportedNorm


def _as_tensor(data: Any) -> Any:
    return data.detach() if _is_norm(data) else data


def _as_numbers(data: Any) -> Any:
    """Raises TypeError unless it holds nothing but norms."""
    if _is_norm(data):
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
    return _as_tensor(data)


def integrate(module: Any, host: Host) -> None:
    operations = importlib.import_module("accelerate.utils.operations")

    def take_norm(original: Function) -> Function:
        """Every collective walks through its data with this function, which calls itself by name for each part."""

        @functools.wraps(original)
        def recursively_apply(func: Function, data: Any, *args: Any, **kwargs: Any) -> Any:
            is_refused = _is_norm(data) and kwargs.get("error_on_other_type") and host.on
            return original(func, data.detach() if is_refused else data, *args, **kwargs)

        return recursively_apply

    def take_norm_as_metric(original: Function) -> Function:
        @functools.wraps(original)
        def gather_for_metrics(*args: Any, **kwargs: Any) -> Any:
            if host.on:
                args, kwargs = tuple(map(_for_metrics, args)), {key: _for_metrics(each) for key, each in kwargs.items()}
            return original(*args, **kwargs)

        return gather_for_metrics

    def give_its_device(original: Function) -> Function:
        @functools.wraps(original)
        def find_device(data: Any) -> Any:
            return original(_as_tensor(data) if host.on else data)

        return find_device

    def give_its_shape(original: Function) -> Function:
        @functools.wraps(original)
        def get_shape(data: Any) -> Any:
            return original(operations.recursively_apply(_as_tensor, data, test_type=_is_norm) if host.on else data)

        return get_shape

    host.wrap(operations, "recursively_apply", take_norm)
    # The debug mode checks the device before each collective, and compares the ranks' shapes.
    host.wrap(operations, "find_device", give_its_device)
    host.wrap(operations, "get_shape", give_its_shape)
    host.wrap(module, "Accelerator.gather_for_metrics", take_norm_as_metric)


NORM = Integration(
    name="accelerate-norm",
    summary="Lets accelerate's collectives take the reported norm.",
    module="accelerate.accelerator",
    install=integrate,
)
