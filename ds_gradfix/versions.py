"""The tested DeepSpeed releases, and how a version is compared with a range."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

OLDEST_RELEASE = "0.12.3"


class LibraryVersions(NamedTuple):
    """The versions of the libraries above DeepSpeed. A library that is not installed has None."""

    transformers: str | None = None
    accelerate: str | None = None

    def meets(self, requirement: str) -> bool:
        """Test a requirement such as "accelerate<1.8". An unreadable version meets all, as it may have any defect."""
        name = next(name for name in self._fields if requirement.startswith(name))
        version = getattr(self, name)
        return version is not None and (not within(version, ">=0") or within(version, requirement.removeprefix(name)))


@functools.cache
def tested_releases() -> tuple[str, ...]:
    return tuple(Path(__file__).with_name("tested_releases.txt").read_text(encoding="ascii").split())


def is_tested(release: str) -> bool:
    # Installing a published release outside a git checkout can append this suffix.
    return release.removesuffix("+unknown") in tested_releases()


@functools.cache
def within(release: str, *ranges: str) -> bool:
    """Whether the version number, without its build suffix, lies in one of the ranges."""
    try:
        number = _number_of(release)
    except InvalidVersion:
        return False
    return any(number in _range_of(text) for text in ranges)


_range_of = functools.cache(SpecifierSet)


@functools.cache
def _number_of(release: str) -> Version:
    return Version(Version(release).base_version)


@functools.cache
def may_be_within(release: str, *ranges: str) -> bool:
    """Like `within`, but an untested build also counts as the tested releases on either side of it."""
    if is_tested(release):
        return within(release, *ranges)
    if not within(release, ">=0"):
        return True  # Its version cannot be read, so it may have any defect.
    earlier = [each for each in tested_releases() if within(release, f">{each}")]
    later = [each for each in tested_releases() if within(release, f"<={each}")]
    return any(within(each, *ranges) for each in (release, *earlier[-1:], *later[:1]))


def is_too_old(release: str) -> bool:
    return within(release, f"<{OLDEST_RELEASE}")
