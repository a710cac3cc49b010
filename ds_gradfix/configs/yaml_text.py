"""YAML as accelerate reads it (PyYAML's safe loader)."""

from __future__ import annotations

import re
from typing import Any

import yaml

from .limits import MAX_DEPTH, MAX_YAML_VALUES, TOO_DEEP, ConfigError, clipped


class _Loader(yaml.SafeLoader):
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
        line = text.count("\n", 0, pasted.start()) + 1
        raise ConfigError(f"line {line}: a no-break space (U+00A0). Use plain spaces.")
    try:
        _measure(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if "'\\t'" in str(error.problem):
            raise _error(error.problem_mark, "YAML is indented with spaces, not tabs") from None
        start = error.context_mark
        context = f" ({error.context}, from line {start.line + 1})" if error.context and start else ""
        raise _error(error.problem_mark or start, f"{str(error.problem)[:200]}{context}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"line {line}: YAML does not allow the character U+{error.character:04X}.") from None


def _measure(text: str) -> None:
    """Runs before anything is built, because a few lines of aliases can stand for billions of values."""
    total = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    scanner = yaml.SafeLoader(text)
    try:
        while event := scanner.get_event():
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append((event.anchor, total))
                sizes[event.anchor] = MAX_YAML_VALUES  # an alias inside its own anchor never ends
                total += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = unclosed.pop()
                sizes[anchor] = total - before
            elif isinstance(event, yaml.AliasEvent):
                total += sizes.get(event.anchor, 1)
            elif isinstance(event, yaml.ScalarEvent):
                total += 1
            if len(unclosed) > MAX_DEPTH:
                raise _error(event.start_mark, TOO_DEEP)
            if total > MAX_YAML_VALUES:
                raise _error(event.start_mark, f"over the limit of {MAX_YAML_VALUES} values, with aliases expanded")
    except ConfigError:
        raise
    except (ValueError, OverflowError):  # an escape beyond Unicode, or an endless version number
        raise _error(scanner.get_mark(), "a number or an escape is out of range") from None


def _error(mark: Any, cause: str) -> ConfigError:
    return ConfigError(f"line {mark.line + 1}: {cause}.")
