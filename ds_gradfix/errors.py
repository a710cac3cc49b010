"""What the plugin raises."""


class GradfixError(RuntimeError):
    """Base of every error that the plugin raises."""


class SettingsError(GradfixError, ValueError):
    """A setting has an unknown name or an unusable value."""
