"""The places in DeepSpeed at which a hook can stand, and the calls that it gets there."""
