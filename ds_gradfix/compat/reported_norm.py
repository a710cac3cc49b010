"""What get_global_grad_norm() returns. Stock gives a tensor or a float, and scripts are written for either."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from .lazy import accelerator, torch

_TORCH_SAVE_PROTOCOL = 2


class ReportedNorm(float):
    """A float that also answers as a tensor of no dimensions. The tensor is made only when somebody asks for it."""

    __slots__ = ("_tensor",)

    def _as_tensor(self) -> Any:
        if not hasattr(self, "_tensor"):
            self._tensor = torch.tensor(float(self), dtype=torch.float32, device=accelerator().current_device_name())
        return self._tensor

    def item(self) -> float:
        own = float.__float__(self)
        if hasattr(self, "_tensor") and self._tensor != own:  # written in place, as all_reduce does
            return float(self._tensor)
        return own

    __float__ = item

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(self._as_tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple = (), kwargs: Any = None
    ) -> Any:
        """As a number where torch takes one, since that suits tensors on any device."""

        def call(convert: Callable[[ReportedNorm], object]) -> Any:
            options = {key: _converted(value, convert) for key, value in (kwargs or {}).items()}
            return function(*_converted(args, convert), **options)

        try:
            return call(cls.item)
        except (TypeError, RuntimeError):
            return call(cls._as_tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Nothing of the plugin is stored. torch.load refuses a call of float(), so torch.save gets a tensor."""
        if protocol == _TORCH_SAVE_PROTOCOL:
            return torch.tensor(self.item(), dtype=torch.float64).__reduce_ex__(protocol)
        return float, (self.item(),)

    def __deepcopy__(self, memo: object = None) -> ReportedNorm:
        return ReportedNorm(self.item())

    __copy__ = __deepcopy__


def _converted(value: Any, convert: Callable[[ReportedNorm], object]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_converted(each, convert) for each in value)
    return convert(value) if isinstance(value, ReportedNorm) else value


def _arithmetic(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        values = _converted(operands, ReportedNorm.item)
        result = operation(*(reversed(values) if reflected else values))
        return ReportedNorm(result) if type(result) is float else result

    return method


# So that a running mean of norms still has item().
for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(ReportedNorm, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(ReportedNorm, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("neg", "abs"):
    setattr(ReportedNorm, f"__{_name}__", _arithmetic(getattr(operator, _name)))
