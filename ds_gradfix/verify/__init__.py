"""Proves the patches by comparing real DeepSpeed with plain PyTorch. Nothing here loads in a training job."""
