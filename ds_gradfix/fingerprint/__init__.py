"""Reduces a tensor to a few numbers that add up over ranks, and compares two of them."""
