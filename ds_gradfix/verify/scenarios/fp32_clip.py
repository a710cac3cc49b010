from .scenario import CLIP, on_family

SCENARIOS = [
    on_family("fp32-clip", "plain", "large", clip=CLIP),
    on_family("fp32-clip", "plain", "small", clip=10.0),
]
