"""How DeepSpeed lays out, saves and loads its checkpoints."""
