"""Finds stream races without a GPU: unmodified DeepSpeed runs on the CPU, against a model of a device's streams.

Start with `check.py`. docs/stream-checker.md gives the method and its limits.
"""
