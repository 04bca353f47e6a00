"""Declarative schedules, lowered to lets, scratch, launches and values for a template."""

from collections.abc import Mapping

from kbuild.plan.schedule.reduction import lower_reduction
from kbuild.plan.schedule.tiling import lower_tiling
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Recipe
from kbuild.recipe.scope import Scope


def lower(recipe: Recipe, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
    """`recipe` with its schedule written out, for the configuration that `constants` describes."""
    if recipe.tiling:
        return lower_tiling(recipe, constants)
    return lower_reduction(recipe, constants, knobs) if recipe.reduction else recipe
