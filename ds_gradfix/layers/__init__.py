"""Looks at a step layer by layer: the survey of its tensors, the per-layer norms, and the explanation of a spike."""
