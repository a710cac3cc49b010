"""The audit's checks. Each compares one part of an update with what plain PyTorch would do."""
