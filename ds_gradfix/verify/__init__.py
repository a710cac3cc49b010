"""The proofs: real DeepSpeed on real ranks, against plain PyTorch. Nothing here loads in a training job."""
