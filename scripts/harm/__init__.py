"""The harm suite: ordinary scripts, run on stock DeepSpeed and with the plugin. docs/internals.md has the method."""
