"""`structs` and `symbols`: what a kernel takes besides buffers and scalars."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kbuild.base.errors import RecipeError
from kbuild.recipe import values
from kbuild.recipe.declarations import IDENTIFIER, check_name
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Expr


def _members(path: str, node: Node) -> Iterator[tuple[str, Expr]]:
    """Each leaf, under the name that C++ has for it: `size.x` or `strides[0]`."""
    if isinstance(node.value, list):
        for index, item in enumerate(node.many()):
            yield from _members(f"{path}[{index}]", item)
    elif isinstance(node.value, dict):
        for key, child in node.items():
            if not re.fullmatch(IDENTIFIER, key):
                hint = "a table stands for a nested struct, and a list for an array"
                raise RecipeError(f"`{key}` is not a member's name", child.key_where, hint)
            yield from _members(f"{path}.{key}" if path else key, child)
    else:
        yield path, values.expression(node)


def read_structs(top: Table) -> dict[str, dict[str, Expr]]:
    for _, node in top.items("structs"):
        node.expect(dict)
    return {
        check_name(k, node.key_where): dict(_members("", node)) for k, node in top.items("structs")
    }


def read_symbols(top: Table) -> dict[str, Expr]:
    for name, node in top.items("symbols"):
        if not re.fullmatch(rf"{IDENTIFIER}(::{IDENTIFIER})*", name):
            raise RecipeError(f"`{name}` is not a variable's name", node.key_where)
    return {name: values.expression(node) for name, node in top.items("symbols")}
