"""One adapter for each class that DeepSpeed wraps around the user's optimizer, and their helpers."""
