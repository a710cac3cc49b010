"""The keys that DeepSpeed reads from a config, and in which releases. scripts/config_keys.py derives the table."""

import functools
from pathlib import Path

from ..versions import within

TABLE = Path(__file__).with_name("config_keys.txt")
SECTION_ALIASES = {"bfloat16": "bf16"}


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, str]] = {}
    for line in TABLE.read_text(encoding="ascii").splitlines():
        if not line.startswith("#"):
            path, _, releases = line.partition(" ")
            section, _, key = path.rpartition(".")
            sections.setdefault(section, {})[key] = releases
    return sections


def known_keys(section: str) -> dict[str, str]:
    """Maps each key to its range of releases, or to "" for all. The top level is "". A free-form section has none."""
    return _table().get(section, {})


def release_reads(release: str, path: str) -> bool:
    section, _, key = path.rpartition(".")
    if not known_keys(section):
        return release_reads(release, section)
    releases = known_keys(section).get(key)
    return releases is not None and (not releases or within(release, releases))
