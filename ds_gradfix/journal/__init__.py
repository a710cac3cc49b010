"""The journal of a run: its format, its writer, and the report, plot and diff that read it without torch."""
