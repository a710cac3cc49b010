"""Reads the package's source for the tests of the design's rules.

A place is a folder or a module, such as "compat" or "journal/plot". A rule lists the places that are exempt wherever it
can, so that it covers a new folder at once. A place that does not exist fails the test.
"""

import ast
import functools

from helpers import ROOT

PACKAGE = ROOT / "ds_gradfix"


@functools.cache
def _all_modules():
    paths = sorted(PACKAGE.rglob("*.py"))
    return {path.relative_to(PACKAGE).with_suffix("").as_posix(): ast.parse(path.read_bytes()) for path in paths}


def modules_in(*places):
    """Returns the syntax trees by the module's path."""
    found = {}
    for place in places:
        own = {name: tree for name, tree in _all_modules().items() if f"{name}/".startswith(f"{place}/")}
        assert own.keys() - {f"{place}/__init__"}, f"ds_gradfix/{place} has moved, or is empty"
        found.update(own)
    return found


def modules_outside(*places):
    exempt = modules_in(*places)
    return {name: tree for name, tree in _all_modules().items() if name not in exempt}


def nodes_of(modules, kind=ast.AST):
    """Returns pairs of a module's path and a node."""
    return [(name, node) for name, tree in modules.items() for node in ast.walk(tree) if isinstance(node, kind)]
