"""Parses YAML as accelerate does, with PyYAML's safe loader."""

import re
from typing import Any

import yaml

from .errors import MAX_DEPTH, MAX_YAML_VALUES, TOO_DEEP, ConfigError, clipped, error_at


class _Loader(yaml.SafeLoader):
    """Holds the input to the limits before anything is built, since a few aliases can stand for billions of values."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[object, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        if self._depth == MAX_DEPTH and isinstance(event, yaml.CollectionStartEvent):
            raise _error(event.start_mark, TOO_DEEP)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._values += self._sizes.get(node, MAX_YAML_VALUES + 1)  # An alias inside its own anchor never ends.
        else:
            self._values += 1
            self._sizes[node] = self._values - before
        if self._values > MAX_YAML_VALUES:
            raise _error(event.start_mark, f"over the limit of {MAX_YAML_VALUES} values, with aliases expanded")
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ConfigError:
            raise
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            # PyYAML lets these through without a line, for a date like 2024-13-45 or a wrong tag.
            raise _error(node.start_mark, f"not a valid {clipped(node.tag.rpartition(':')[2])}") from None


def parse_yaml(text: str) -> object:
    # YAML takes a no-break space for a letter, so the key would vanish, or the error point elsewhere.
    if pasted := re.search(r"^[ \w]*(: ?)?\u00a0", text, re.MULTILINE):
        raise error_at(text, pasted.start(), "a no-break space (U+00A0). Use plain spaces.")
    try:
        loader = _Loader(text)
        return loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        if "'\\t'" in str(error.problem):
            raise _error(error.problem_mark, "YAML is indented with spaces, not tabs") from None
        start = error.context_mark
        context = f" ({error.context}, from line {start.line + 1})" if error.context and start else ""
        raise _error(error.problem_mark or start, f"{str(error.problem)[:200]}{context}") from None
    except yaml.reader.ReaderError as error:
        raise error_at(text, error.position, f"YAML does not allow the character U+{error.character:04X}.") from None
    except ConfigError:
        raise
    except (ValueError, OverflowError):  # The scanner met an escape beyond Unicode, or an endless version number.
        raise _error(loader.get_mark(), "a number or an escape is out of range") from None


def _error(mark: Any, cause: str) -> ConfigError:
    return ConfigError(f"line {mark.line + 1}: {cause}.")
