"""JSON as Hugging Face reads it (json), or else as DeepSpeed does (hjson)."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from typing import Any

from .limits import TOO_DEEP, ConfigError, clipped, listed

# Hjson takes anything without quotes for text up to the end of the line, which hides most typing errors.
_SWALLOWED = re.compile(r"""[,}\]]$|["“”]|\s(#|//|/\*)""")
_BARE_VALUES = re.compile(
    r"""
    (?s: /\*.*?(?:\*/|\Z) | '''.*?(?:'''|\Z) ) | (?:\#|//).*  # comments, and text over several lines
    | "(?:\\.|[^"\\\n])*"? | '(?:\\.|[^'\\\n])*'?
    | (?P<huge> (?<![\w.]) \d (?:[\d.eE+-]{400} | [\d.]*[eE]\+?\d{3}\d*) )
    | :\s* (?! //|/\* | -?\d[\d.eE+-]{400}
        | (?:true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?) [ \t]* (?:[,}\]\#\n]|//|/\*|\Z) )
      (?P<bare> [^\s"'{\[\#,}\]] .* )
    """,
    re.VERBOSE,
)
_PASTED = re.compile('["“”‘’\u00a0\u200b\ufeff]')  # noqa: RUF001


def parse_json(text: str, notes: list[str]) -> object:
    repeated: list[str] = []

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return dict(pairs)

    try:
        try:
            tree = json.loads(text, object_pairs_hook=to_dict)
        except json.JSONDecodeError as strict:
            repeated.clear()
            tree = _parse_hjson(text, to_dict)
            notes.append(
                f"Not strict JSON from line {strict.lineno} on (a comment, a stray or missing comma, or quoting): "
                "DeepSpeed reads it, but Hugging Face would refuse it."
            )
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(f"{TOO_DEEP}.") from None
    except ValueError:  # Python's own limit on the digits of an integer
        longest = max(re.finditer(r"\d+", text), key=lambda digits: len(digits[0]))
        raise _error(text, longest.start(), "the number is too large") from None
    if repeated:
        notes.append(
            f"Given twice: {listed(repeated)}. The last one counts here and in Hugging Face; "
            "DeepSpeed refuses such a file."
        )
    return tree


def _parse_hjson(text: str, to_dict: Any) -> object:
    import hjson

    def checked_keys(pairs: list[tuple[str, Any]]) -> Any:
        for key, _ in pairs:
            if (odd := _PASTED.search(key)) and key in text:
                cause = f"the key {clipped(key)} holds the character U+{ord(odd[0]):04X}. Use plain quotes and spaces"
                raise _error(text, text.index(key), cause)
        return to_dict(pairs)

    _refuse_slips(text)
    try:
        return hjson.loads(text, object_pairs_hook=checked_keys)
    except hjson.HjsonDecodeError as error:
        if error.pos >= len(text.rstrip()):
            raise _error(text, len(text.rstrip()), "the text ends early. A closing }, ] or quote is missing") from None
        if error.msg.startswith("Invalid control character"):
            raise _error(text, error.pos - 1, "a string lacks its closing quote, or holds a raw tab") from None
        if error.msg == "Extra data":
            raise _error(text, error.pos, "text follows the closing brace. Is there one } too many?") from None
        raise _error(
            text, error.pos, error.msg.removesuffix(" starting at").replace("\\X escape sequence %r", "escape")
        ) from None
    except IndexError:  # hjson runs off the end of these two
        start = max(text.rfind("/*"), text.rfind("'''"), 0)
        raise _error(text, start, "a comment or a multi-line string is never closed") from None


def _refuse_slips(text: str) -> None:
    for found in _BARE_VALUES.finditer(text):
        # hjson would overflow, or scan the number again at every later comma.
        if found["huge"] and (len(found["huge"]) > 400 or _overflows(found["huge"])):
            raise _error(text, found.start(), "the number is too large")
        if _SWALLOWED.search(value := (found["bare"] or "").rstrip()):
            hint = "Look for a missing comma or quote; true, false and null are lower case"
            raise _error(text, found.start("bare"), f"`{clipped(value)}` is not one JSON value. {hint}")


def _overflows(number: str) -> bool:
    return number.count(".") < 2 and math.isinf(float(number))


def _error(text: str, position: int, cause: str) -> ConfigError:
    line = text.count("\n", 0, position) + 1
    return ConfigError(f"line {line}: {cause}{'' if cause.endswith('?') else '.'}")
