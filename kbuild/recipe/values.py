"""Readers for the kinds of value that recipes and `kbuild.toml` share."""

from __future__ import annotations

import os
import re
from pathlib import Path

from kbuild.base.errors import Location, RecipeError
from kbuild.hardware.target import Arch
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Expr, constant, parse
from kbuild.recipe.model import Word

_SIZE = re.compile(r"\s*([0-9]{1,9})\s*(K|KB|KiB|B)\s*", re.IGNORECASE)


def expression(node: Node) -> Expr:
    if isinstance(node.value, str):
        return parse(node.value, node.where)
    if isinstance(node.value, int | float):
        return constant(node.value, node.where)
    raise node.wrong_type("a number or an expression in quotes")


def size_in_bytes(value: object) -> int | None:
    """Of a carveout that is a size."""
    size = _SIZE.fullmatch(value) if isinstance(value, str) else None
    return int(size[1]) * (1 if size[2].upper() == "B" else 1024) if size else None


def carveout(raw: object, where: Location) -> Expr:
    """A percentage, as an expression or as "15%"; or a size such as "64KB", which stays text."""
    if size_in_bytes(raw) is not None:
        return parse(repr(raw), where, verbatim=False)
    is_odd_size = isinstance(raw, str) and re.fullmatch(r"\s*([\d.]+\s*[A-Za-z]+)?\s*", raw)
    if isinstance(raw, str) and not is_odd_size:
        return parse(re.sub(r"(?<=\d)\s*%\s*$", "", raw), where)
    if type(raw) is not int:
        raise RecipeError('a carveout is a whole percentage, or a size such as "64KB"', where)
    return constant(raw, where)


def word(node: Node) -> Word:
    return Word(node.text(), node.where)


def architectures(table: Table) -> tuple[Arch, ...]:
    lists = (Arch.parse_list(str(node.value), node.where) for node in table.many("arch"))
    return tuple(dict.fromkeys(arch for listed in lists for arch in listed))


def path_from(base: Path, node: Node) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(node.text())))


def folders(table: Table, key: str, base: Path) -> tuple[Path, ...]:
    for node in table.many(key):
        if not os.path.isdir(path_from(base, node)):
            hint = "a relative path starts at the folder of this file"
            raise node.error(f"there is no folder `{node.value}`", hint)
    return tuple(path_from(base, node) for node in table.many(key))


def flags(table: Table) -> tuple[str, ...]:
    """Compiler flags. An item such as "-Xptxas -O2" counts as its words."""
    found: list[str] = []
    for node in table.many("flags"):
        text = node.text().strip()
        if text.startswith(("-I", "--include-path", "-isystem")):
            raise node.error("include folders do not go in `flags`", 'write include = ["folder"]')
        found += [text] if text.startswith("-D") and " -" not in text else text.split()
    return tuple(found)
