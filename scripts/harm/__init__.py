"""The harm suite: ordinary scripts, run on stock DeepSpeed and with the plugin. docs/verification.md has the method."""
