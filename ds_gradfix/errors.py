"""The errors that the plugin raises."""

from .terminal import inert_message


class GradfixError(RuntimeError):
    """The base of all our errors. Control characters in its text are spelt out, so they cannot steer the terminal."""

    def __init__(self, message: object = "") -> None:
        super().__init__(inert_message(str(message)))


class SettingsError(GradfixError, ValueError):
    """A setting has an unknown name or an unusable value."""
