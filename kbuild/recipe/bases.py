"""`extends`: read a recipe on top of the files that it builds on."""

from __future__ import annotations

import os
from pathlib import Path

from kbuild.base import shipped
from kbuild.base.errors import Location, display_path
from kbuild.recipe import values
from kbuild.recipe.document import CombinedNode, Node

# These say which recipe this is, so a recipe never takes them from its base.
_NOT_INHERITED = ("extends", "name", "backward")


def load_with_bases(path: Path) -> tuple[Node, tuple[Location, ...]]:
    """Return a recipe's table with its bases' keys filled in, and the start of each base."""
    documents = {path: Node.load(path)}
    while named := dict(documents[path].items()).get("extends"):
        path = _find_base(named, path.parent)
        if any(path.samefile(earlier) for earlier in documents):
            raise named.error(f"{display_path(path)} ends up extending itself")
        documents[path] = Node.load(path)
    combined, *bases = documents.values()
    for base in bases:
        inherited = {key: node for key, node in base.items() if key not in _NOT_INHERITED}
        combined = _override(CombinedNode(base, inherited), combined)
    return combined, tuple(base.origin for base in bases)


def _find_base(named: Node, folder: Path) -> Path:
    """Look beside the recipe first. A copy of a shipped recipe finds its base among kbuild's."""
    for start in (folder, shipped.RECIPES):
        path = values.path_from(start, named)
        if os.path.isfile(path) and not path.samefile(named.origin.path or ""):
            return path
    hint = "a relative path starts at the folder of this file, or else at kbuild's recipes"
    raise named.error(f"there is no file `{named.value}` to extend", hint)


def _override(base: Node, own: Node) -> Node:
    """Tables are merged key by key, and conditions add up. Any other value is replaced."""
    if own.path == ("require",):
        return CombinedNode(own, [*base.many(), *own.many()])
    if not isinstance(base.value, dict) or not isinstance(own.value, dict):
        return own
    children = dict(base.items())
    for key, child in own.items():
        children[key] = _override(children[key], child) if key in children else child
    return CombinedNode(own, children)
