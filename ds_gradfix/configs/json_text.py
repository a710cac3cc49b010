"""Parses JSON with the two libraries that a job would use: Hugging Face's is json, and DeepSpeed's is hjson."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import hjson
from hjson.decoder import make_scanner, scantfnns

from .errors import TOO_DEEP, ConfigError, clipped, error_at, listed

_Pairs = list[tuple[str, Any]]
_MAX_DIGITS = 400  # more than any float has
_ENDLESS_NUMBER = re.compile(rf"[\d.eE+-]{{{_MAX_DIGITS}}}")
_SYNTAX_IN_VALUE = re.compile(r"""[,}\]]$|["“”]|\s(#|//|/\*)""")
_ODD_IN_KEY = re.compile('["“”‘’\u00a0\u200b\ufeff]')  # noqa: RUF001


def parse_json(text: str, notes: list[str]) -> object:
    """Return the parsed text, and add a note for each thing that one of the two libraries would refuse."""
    repeated: list[str] = []

    def to_dict(pairs: _Pairs) -> dict[str, Any]:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return dict(pairs)

    try:
        try:
            # Python limits the digits of an integer. Cut short, it is still too large, and is refused with its key.
            tree = json.loads(text, object_pairs_hook=to_dict, parse_int=lambda digits: int(digits[:_MAX_DIGITS]))
        except json.JSONDecodeError as strict:
            repeated.clear()
            tree = _parse_hjson(text, to_dict)
            notes.append(
                f"Not strict JSON from line {strict.lineno} on (a comment, a stray or missing comma, or quoting): "
                "DeepSpeed reads it, but Hugging Face would refuse it."
            )
    except RecursionError:
        raise ConfigError(f"{TOO_DEEP}.") from None
    if repeated:
        notes.append(
            f"Given twice: {listed(repeated)}. The last one counts here and in Hugging Face; "
            "DeepSpeed refuses such a file."
        )
    return tree


def _parse_hjson(text: str, to_dict: Callable[[_Pairs], object]) -> object:
    def check_keys(pairs: _Pairs) -> object:
        # Hjson needs no quotes around a key, so it takes curly quotes and invisible characters for a part of it.
        for key, _ in pairs:
            if (odd := _ODD_IN_KEY.search(key)) and key in text:
                cause = f"the key {clipped(key)} holds the character U+{ord(odd[0]):04X}. Use plain quotes and spaces."
                raise error_at(text, text.index(key), cause)
        return to_dict(pairs)

    decoder = hjson.HjsonDecoder(object_pairs_hook=check_keys)
    decoder.parse_tfnns = _parse_unquoted_value
    decoder.scan_once, decoder.scan_object_once = make_scanner(decoder)
    try:
        return decoder.decode(text)
    except hjson.HjsonDecodeError as error:
        raise _in_plain_words(error, text) from None
    except IndexError:  # hjson runs off the end of the text in these two cases.
        start = max(text.rfind("/*"), text.rfind("'''"), 0)
        raise error_at(text, start, "a comment or a multi-line string is never closed.") from None


def _parse_unquoted_value(decoder: hjson.HjsonDecoder, text: str, start: int) -> tuple[object, int]:
    """Refuse typing errors such as `True,`, which Hjson takes for a string that lasts to the end of the line."""
    try:
        if _ENDLESS_NUMBER.match(text, start):  # hjson would scan it again at every later comma.
            raise OverflowError
        value, end = scantfnns(decoder, text, start)
    except OverflowError:
        raise error_at(text, start, "the number is too large.") from None
    if isinstance(value, str) and _SYNTAX_IN_VALUE.search(value):
        hint = "Look for a missing comma or quote; true, false and null are lower case."
        raise error_at(text, start, f"`{clipped(value)}` is not one JSON value. {hint}")
    return value, end


def _in_plain_words(error: hjson.HjsonDecodeError, text: str) -> ConfigError:
    if error.pos >= (end := len(text.rstrip())):
        return error_at(text, end, "the text ends early. A closing }, ] or quote is missing.")
    if error.msg.startswith("Invalid control character"):
        return error_at(text, error.pos - 1, "a string lacks its closing quote, or holds a raw tab.")
    if error.msg == "Extra data":
        return error_at(text, error.pos, "text follows the closing brace. Is there one } too many?")
    cause = error.msg.removesuffix(" starting at").replace("\\X escape sequence %r", "escape")
    return error_at(text, error.pos, f"{cause}.")
