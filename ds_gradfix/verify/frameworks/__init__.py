"""Trains through the installed Trainer or accelerate, and holds the result against the same run under DDP."""
