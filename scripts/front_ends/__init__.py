"""Runs the popular front ends, unmodified, with a tiny model."""
