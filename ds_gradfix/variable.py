"""The variable that turns the plugin on, and how it spells a switch. Start-up imports this, so it imports nothing."""

VARIABLE = "DS_GRADFIX"
ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off", "")
