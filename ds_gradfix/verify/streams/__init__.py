"""Finds stream races without a GPU: unmodified DeepSpeed runs on the CPU, against a model of a device's streams.

Start with `check.py`. docs/internals.md gives the method and its limits.
"""
