"""The hook points in DeepSpeed, and the calls that hooks are given there."""

from .call import Call
from .points import HookPoint, Hooks

__all__ = ["Call", "HookPoint", "Hooks"]
