"""The limits on a config, the error for an unusable one, and how messages quote a user's text."""

import json

from ..errors import GradfixError
from ..terminal import inert

# Real configs stay under a tenth of each.
MAX_BYTES = 64 * 1024
MAX_DEPTH = 32
MAX_YAML_VALUES = 5000  # An alias counts as all the values that it stands for.

TOO_LARGE = f"larger than the limit of {MAX_BYTES // 1024} KiB"
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_QUOTED_LENGTH = 60


class ConfigError(GradfixError, ValueError):
    """The input cannot be read as a DeepSpeed config."""

    def __init__(self, message: str) -> None:
        super().__init__(inert(message))


def error_at(text: str, position: int, cause: str) -> ConfigError:
    line = text.count("\n", 0, position) + 1
    return ConfigError(f"line {line}: {cause}")


def clipped(text: str) -> str:
    return inert(text if len(text) <= _QUOTED_LENGTH else f"{text[:_QUOTED_LENGTH]}...")


def quoted(value: object) -> str:
    return clipped(json.dumps(value, ensure_ascii=False))


def listed(names: list[str], most: int = 4) -> str:
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(clipped, names[:most])) + rest
