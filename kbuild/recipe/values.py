"""Readers for the kinds of value that recipes and `kbuild.toml` share."""

from __future__ import annotations

import os
import re
from pathlib import Path

from kbuild.base.errors import Location, RecipeError
from kbuild.hardware.target import Arch
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import ELEMENT_FUNCTIONS, Expr, constant, parse
from kbuild.recipe.model import Word

_SIZE = re.compile(r"\s*([0-9]{1,9})\s*(K|KB|KiB|B)\s*", re.IGNORECASE)
_BLANK_OR_OTHER_SIZE = r"\s*([\d.]+\s*[A-Za-z]+)?\s*"  # such as "1.5KB" or "1MB"


def expression(node: Node) -> Expr:
    if isinstance(node.value, str):
        return parse(node.value, node.where)
    if isinstance(node.value, int | float):
        return constant(node.value, node.where)
    raise node.wrong_type("a number or an expression in quotes")


def element_expression(node: Node) -> Expr:
    """Read an expression that a kernel computes for each element."""
    return parse(node.text(), node.where, ELEMENT_FUNCTIONS)


def size_in_bytes(value: object) -> int | None:
    """Return the bytes in a carveout such as "64KB", or None if `value` is not such a size."""
    size = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if size is None:
        return None
    unit = 1 if size[2].upper() == "B" else 1024
    return int(size[1]) * unit


def carveout(raw: object, where: Location) -> Expr:
    """Read a percentage, as an expression or as "15%"; or a size such as "64KB", kept as text."""
    if type(raw) is int:
        return constant(raw, where)
    if size_in_bytes(raw) is not None:
        return parse(repr(raw), where, verbatim=False)
    if not isinstance(raw, str) or re.fullmatch(_BLANK_OR_OTHER_SIZE, raw):
        raise RecipeError('a carveout is a whole percentage, or a size such as "64KB"', where)
    without_percent_sign = re.sub(r"(?<=\d)\s*%\s*$", "", raw)
    return parse(without_percent_sign, where)


def word(node: Node) -> Word:
    return Word(node.text(), node.where)


def words(node: Node) -> tuple[Word, ...]:
    return tuple(map(word, node.many()))


def architectures(table: Table) -> tuple[Arch, ...]:
    lists = (Arch.parse_list(str(node.value), node.where) for node in table.many("arch"))
    return tuple(dict.fromkeys(arch for listed in lists for arch in listed))


def path_from(base: Path, node: Node) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(node.text())))


def folders(table: Table, key: str) -> tuple[Path, ...]:
    found = []
    for node in table.many(key):
        assert node.origin.path
        found.append(path_from(node.origin.path.parent, node))
        if not os.path.isdir(found[-1]):
            hint = "a relative path starts at the folder of this file"
            raise node.error(f"there is no folder `{node.value}`", hint)
    return tuple(found)
