"""Judges a checkpoint or an exported model by what its files show. torch is imported once a value is read."""
