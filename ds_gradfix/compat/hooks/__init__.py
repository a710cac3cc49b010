"""The hook points in DeepSpeed, and the calls that hooks are given there."""
