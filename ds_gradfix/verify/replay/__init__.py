"""Trains tiny models with DeepSpeed, and compares each update with plain PyTorch's."""
