"""Trains through the installed Trainer or accelerate, and compares the result with the same run under DDP."""
