from .scenario import on_family

SCENARIOS = [
    on_family("resume-masters", family, proves=proves, resume_at=1, steps=2, load="weights")
    for family, proves in (("unfused", "half"), ("bf16-optimizer", "bf16"), ("zero2", "zero"))
]
