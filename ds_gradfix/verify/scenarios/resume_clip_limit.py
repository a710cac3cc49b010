from .scenario import CLIP, on_family

SCENARIOS = [
    *(
        on_family("resume-clip-limit", family, clip=1.0, resume_at=2, resume_clip=CLIP)
        for family in ("zero2", "bf16-optimizer", "fused", "unfused")
    ),
]
