from .scenario import on_family

SCENARIOS = [on_family("weight-edits", family, edit_at=1, steps=2) for family in ("zero2", "zero3", "fused")]
