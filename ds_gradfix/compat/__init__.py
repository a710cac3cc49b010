"""The only place that knows DeepSpeed's private names. Importing it loads neither torch nor DeepSpeed."""
