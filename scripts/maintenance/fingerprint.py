"""Names the state of the plugin's code, so that an interrupted run of the GPU or upstream tests resumes only on it."""

from __future__ import annotations

import ast
import functools
import hashlib
from pathlib import Path

import ds_gradfix

_NOT_IN_A_RUN = ("cli", "configs")


@functools.cache
def fingerprint(package: Path = Path(ds_gradfix.__file__).parent) -> str:
    """Comments, docstrings and formatting do not count."""
    paths = sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py"))
    trees = [
        (path, _plain(ast.parse((package / path).read_bytes())))
        for path in paths
        if path.partition("/")[0] not in _NOT_IN_A_RUN
    ]
    return hashlib.sha256(ascii(trees).encode()).hexdigest()[:7]


def _plain(node: object) -> object:
    """Unlike ast.dump, this leaves out the empty fields in which versions of Python differ."""
    if isinstance(node, list):
        return [
            _plain(each) for each in node if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        ]
    if isinstance(node, ast.AST):
        return type(node).__name__, [
            (name, _plain(value)) for name, value in ast.iter_fields(node) if value not in (None, [])
        ]
    return node
