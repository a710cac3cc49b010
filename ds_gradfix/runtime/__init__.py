"""Puts the patches into a process, and keeps their state for each engine."""
