"""A run's record: its format, the two ways of writing it, and the report and the diff that read it."""
