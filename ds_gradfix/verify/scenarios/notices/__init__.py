"""Scenarios for the defects that are only named, by topic. Each must be wrong exactly where it is warned of."""
