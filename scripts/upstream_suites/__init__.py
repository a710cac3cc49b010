"""Runs the DeepSpeed tests of other projects on CPU ranks, without and with the plugin."""
