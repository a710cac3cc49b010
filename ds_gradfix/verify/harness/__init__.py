"""The test harness: real ranks under a time limit, with the plugin on or off."""
