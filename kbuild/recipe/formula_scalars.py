"""The struct through which a kernel receives the scalars that its recipe's formulas use.

A recipe that extends another can then add a scalar and use it in a formula, and need not touch the
launch or the template.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kbuild.recipe.expr import parse
from kbuild.recipe.expr.emit import variable
from kbuild.recipe.model import Arg, Recipe

FORMULA_SCALARS = "formula_scalars"


def formula_scalars(recipe: Recipe) -> list[Arg]:
    used = {name for expr in recipe.formulas.values() for name in expr.names}
    return [arg for name, arg in recipe.scalars.items() if name in used]


def with_formula_scalars(recipe: Recipe, declared: Collection[str]) -> Recipe:
    """Add the struct if a launch passes it, and the recipe has not declared that name itself."""
    passed = {expr.text for launch in recipe.launches for expr in launch.call.args or ()}
    own = {*declared, *recipe.scalars, *recipe.buffers, *recipe.dimensions}
    if FORMULA_SCALARS not in passed - own:
        return recipe
    members = {
        variable(arg.name): parse(arg.name, arg.where, verbatim=False)
        for arg in formula_scalars(recipe)
    }
    return replace(recipe, structs={**recipe.structs, FORMULA_SCALARS: members})
