"""Helpers for tensors, autograd and files. Importing them loads neither torch nor DeepSpeed."""
