"""The shapes that a recipe serves, and what it tells the tuner about choosing among them."""

from __future__ import annotations

import math
from collections.abc import Collection

from kbuild.recipe import keys, values
from kbuild.recipe.cases import read_binding
from kbuild.recipe.document import Node
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Data, Recipe, ShapeRange, SizeRange, Tuning
from kbuild.recipe.names import value_names


def read_shapes(
    recipe: Recipe, nodes: list[Node], top_keys: Collection[str]
) -> tuple[ShapeRange, ...]:
    return tuple(_shape_range(recipe, node, top_keys) for node in nodes)


def _shape_range(recipe: Recipe, node: Node, top_keys: Collection[str]) -> ShapeRange:
    table = node.table(keys.SHAPES, top_keys)
    sizes_node = table.need("sizes", "{ n = { min = 1, max = 65536 } }")
    sizes = {
        name: _size(recipe, name, child)
        for name, child in sizes_node.table(recipe.number_names).children.items()
    }
    if missing := [name for name in recipe.dimensions if name not in sizes]:
        hint = f"add sizes.{missing[0]} = {{ min = 1, max = 65536 }}"
        raise sizes_node.error(f"these shapes give the dimension `{missing[0]}` no value", hint)
    conditions = tuple(map(values.expression, table.many("require")))
    for condition in conditions:
        condition.check_names(set(sizes))
    weight = table.get("weight")
    if weight and (type(weight.value) not in (int, float) or not 0 < weight.value < math.inf):
        raise weight.error("`weight` must be a number above zero")
    return ShapeRange(
        table.text("family"), weight.value if weight else 1, sizes, conditions, node.key_where
    )


def _size(recipe: Recipe, name: str, node: Node) -> SizeRange | tuple[int, ...]:
    def whole_number(each: Node) -> int:
        value = read_binding(recipe, name, each.value, each.where)
        if type(value) is not int or value < 0:
            raise each.error(f"a size of `{name}` must be a whole number, not {value}")
        return value

    if not isinstance(node.value, dict):
        if not node.many():
            raise node.error(f"`{name}` needs at least one value")
        return tuple(map(whole_number, node.many()))
    table = node.table(keys.SIZE_RANGE)
    least, most = whole_number(table.need("min", "1")), whole_number(table.need("max", "65536"))
    step = table.optional("step", whole_number)
    if step is None:
        step = 1
    if least < 1 or step < 1:
        hint = "sizes are drawn on a logarithmic scale; to time a size of 0, list it"
        raise node.error("a range's `min` and `step` must be at least 1", hint)
    if most // step * step < least:
        raise node.error(f"no multiple of {step} lies between {least} and {most}")
    return SizeRange(least, most, step)


def read_tuning(recipe: Recipe, node: Node | None, top_keys: Collection[str]) -> Tuning:
    if node is None:
        return Tuning()
    table = node.table(keys.TUNING, top_keys)
    terms = tuple(map(values.expression, table.many("cost_terms")))
    for term in terms:
        term.check_names(value_names(recipe))
    keep = table.get("keep")
    if keep and keep.expect(int) < 1:
        raise keep.error("`keep` must be at least 1")
    candidates = (_candidate(recipe, each) for each in table.many("candidates"))
    return Tuning(
        candidates=tuple(each for each in candidates if each is not None),
        cost_terms=terms,
        keep=keep.value if keep else None,
        same_for=tuple(each.choice(recipe.variants) for each in table.many("same_for")),
    )


def _candidate(recipe: Recipe, node: Node) -> dict[str, Value] | None:
    """Return None for a base's candidate with a value that the recipe no longer lists."""
    chosen = {}
    for name, child in node.table(recipe.params).children.items():
        value = read_binding(recipe, name, child.value, child.where)
        assert not isinstance(value, Data)
        if value not in recipe.params[name]:
            if child.where.path != recipe.path:
                return None
            raise child.error(f"`{name}` does not list {child.value}", "add it in `params`")
        chosen[name] = value
    return chosen
