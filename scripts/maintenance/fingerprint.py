"""Hashes the plugin's code, so that an interrupted run of the GPU or upstream tests resumes only on the same code."""

import functools
import hashlib
from pathlib import Path

import ds_gradfix


@functools.cache
def fingerprint(package: Path = Path(ds_gradfix.__file__).parent) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()[:7]
